"""MovieLens (ml-latest-small; Harper and Konstan) as a hierarchical logistic regression.

    mu, psi ~ N(0, I);   z_i ~ N(mu, diag(exp(psi))^2);   y_ij ~ Bernoulli(logistic(x_ij . z_i))

y is 1 for a rating of 4 or more, and x holds 18 genre flags. The data are for research use and
are not in this repository. Give the folder that holds GroupLens's ratings.csv and movies.csv, or
the same tables as Parquet.
"""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
lazy import jax
lazy import jax.numpy as jnp
lazy from jax.scipy.stats import norm

lazy import platewise as pw

GENRES = (
    *("Action", "Adventure", "Animation", "Children", "Comedy", "Crime", "Documentary", "Drama"),
    *("Fantasy", "Film-Noir", "Horror", "Musical", "Mystery", "Romance", "Sci-Fi", "Thriller"),
    *("War", "Western"),
)


class Ratings(NamedTuple):
    """The ratings, sorted by user."""

    x: np.ndarray
    y: np.ndarray
    user: np.ndarray


def load(folder: str, most: int | None = 20) -> Ratings:
    """Return each user's first `most` ratings, by time and then by movie."""

    def read(name: str) -> pd.DataFrame:
        path = Path(folder) / f"{name}.parquet"
        table = pd.read_parquet(path) if path.exists() else pd.read_csv(path.with_suffix(".csv"))
        return table.rename(columns={"movie_id": "movieId", "user_id": "userId"})

    movies, ratings = read("movies").set_index("movieId"), read("ratings")
    ratings = ratings.sort_values(["userId", "timestamp", "movieId"])
    ratings = ratings if most is None else ratings.groupby("userId").head(most)
    flags = movies.genres.str.get_dummies("|")
    x = flags.loc[ratings.movieId, list(GENRES)].to_numpy(np.float32)
    return Ratings(x, (ratings.rating >= 4).to_numpy(np.float32), pd.factorize(ratings.userId)[0])


def hierarchy(ratings: Ratings) -> tuple[Any, Any]:
    """Return the model and the data for `platewise.fit`."""

    def likelihood(row: dict[str, Any], z: Any, _: Any) -> Any:
        eta = row["x"] @ z
        return row["y"] * eta - jax.nn.softplus(eta)

    zeros = np.zeros(len(GENRES))
    model = pw.Hierarchy(
        global_start={"mu": zeros, "psi": zeros},
        local_start=zeros,
        global_prior=lambda theta: norm.logpdf(theta["mu"]).sum() + norm.logpdf(theta["psi"]).sum(),
        local_prior=lambda z, theta: norm.logpdf(z, theta["mu"], jnp.exp(theta["psi"])).sum(),
        row_likelihood=likelihood,
    )
    return model, pw.Groups({"x": ratings.x, "y": ratings.y}, ratings.user)
