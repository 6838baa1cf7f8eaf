"""Parameter expansion (Liu, Rubin and Wu, 1998): a step along which EM alone only crawls.

If the chains together have not the prior's mean and covariance, a prior that had theirs would fit
better. That is the same model as a standard prior with an affine map in the decoder's first layer.
"""

import numpy as np

from platewise.deep.networks import MLP
from platewise.fitting.ascent import Carried

# Few chains say little of their covariance, so this many standard ones join them for each latent.
_STANDARD_CHAINS = 20
_MOST_VARIANCE = 4.0
_OUTLYING = 8.0


def recentred(carried: Carried, filled: np.ndarray, share: float) -> Carried:
    """Standardise the chains by a `share` of the way, and leave what each decodes to unchanged."""
    theta, chains, tuning = carried.theta, carried.own, carried.shared
    position = np.asarray(chains.position)
    z = np.clip(position.transpose(0, 2, 1)[np.asarray(filled)], -_OUTLYING, _OUTLYING)
    count, size = z.shape
    trust, mean = count / (count + _STANDARD_CHAINS * size), z.mean(axis=0, dtype=float)
    variances, axes = np.linalg.eigh((z.T @ z) / count - np.outer(mean, mean))
    # Narrowing too would hasten the end of weak directions, which may yet find a use.
    scales = np.clip(1 + trust * (variances - 1), 1, _MOST_VARIANCE) ** (share / 2)
    root, inverse = ((axes * each @ axes.T).astype(np.float32) for each in (scales, 1 / scales))
    shift = (share * trust * mean).astype(np.float32)
    assert isinstance(theta.network, MLP)
    return carried._replace(
        theta=theta._replace(network=theta.network.after(shift, root)),
        own=chains._replace(position=inverse @ (position - shift[:, None])),
        shared=tuning._replace(root=inverse @ np.asarray(tuning.root)),
    )
