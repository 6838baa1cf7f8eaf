"""Parameter expansion (Liu, Rubin and Wu, 1998): a step along which EM alone only crawls.

If the chains together have not the prior's mean and covariance, a prior that had theirs would fit
better. That is the same model as a standard prior with an affine map in the decoder's first layer.
"""

import numpy as np

from platewise.inference.stochastic.trainer import TrainingState
from platewise.runtime.placement import Placement
from platewise.runtime.stacks import in_blocks

# Few chains say little of their covariance, so this many standard ones join them for each latent.
_STANDARD_CHAINS = 20
_MAX_VARIANCE = 4.0
_MAX_Z = 8.0


def recentred(
    state: TrainingState, filled: np.ndarray, share: float, placement: Placement
) -> TrainingState:
    """Standardise the chains by a `share` of the way, and leave what each decodes to unchanged.

    `theta.after(shift, matrix)` must be the theta that takes z for `shift + matrix @ z`.
    """
    theta, chains, tuning = state.parameters.theta, state.local.chains, state.tuning
    position = np.asarray(chains.position)
    size = position.shape[1]
    count, total, squares = 0, np.zeros(size), np.zeros((size, size))
    for rows in in_blocks(position):
        z = np.clip(position[rows].transpose(0, 2, 1)[filled[rows]], -_MAX_Z, _MAX_Z)
        count += len(z)
        total += z.sum(axis=0, dtype=float)
        squares += z.T @ z.astype(float)
    count, total, squares = placement.cluster.total(count, total, squares)
    trust, mean = count / (count + _STANDARD_CHAINS * size), total / count
    variances, axes = np.linalg.eigh(squares / count - np.outer(mean, mean))
    # Narrowing too would hasten the end of weak directions, which may yet find a use.
    scales = np.clip(1 + trust * (variances - 1), 1, _MAX_VARIANCE) ** (share / 2)
    root, inverse = ((axes * each @ axes.T).astype(np.float32) for each in (scales, 1 / scales))
    shift = (share * trust * mean).astype(np.float32)
    moved = placement.empty(position.shape)
    for rows in in_blocks(position):
        moved[rows] = inverse @ (position[rows] - shift[:, None])
    return state._replace(
        parameters=state.parameters._replace(theta=theta.after(shift, root)),
        local=state.local._replace(chains=chains._replace(position=moved)),
        tuning=tuning._replace(root=inverse @ np.asarray(tuning.root)),
    )
