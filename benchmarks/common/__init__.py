"""Problems and peers that several studies use."""
