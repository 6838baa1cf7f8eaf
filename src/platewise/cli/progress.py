"""The commands' progress bar."""

from platewise.report.progress import progress_bar

__all__ = ["progress_bar"]
