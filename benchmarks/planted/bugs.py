"""The bugs that are planted: each is a change to one file, and a test that must fail."""

from typing import NamedTuple


class Bug(NamedTuple):
    """`planted` takes the place of `sound`, which must be in the file once."""

    kind: str
    file: str
    what: str
    sound: str
    planted: str
    test: str

    @property
    def place(self) -> str:
        return f"{self.file}, {self.what}"


CONSTRAINED = "interop/test_hierarchy.py::test_constrained_parameters_get_their_jacobians"
NUMPYRO = "interop/numpyro/test_split.py::test_the_engine_gets_the_density_that_numpyro_computes"
DEFAULT_PRIOR = "mixed/test_answers.py::test_the_prior_is_numpyros_with_its_jacobian[2]"
DEVIANCE = "mixed/test_factors.py::test_a_gaussian_maximum_has_its_published_deviance"
REML = f"{DEVIANCE}[sleepstudy-Reaction ~ Days + (Days | Subject)-reml-1743.628-ok]"
FAMILY = "mixed/families/test_contract.py::test_a_family_has_scipys_density"
LOCAL = "integrate/grouped/test_importance.py::test_"
EXACT = f"{LOCAL}a_linear_gaussian_model_is_exact_with_any_number_of_particles[40]"
UNBIASED = f"{LOCAL}the_mean_weight_is_unbiased_for_the_evidence[5]"
BOUNDS = "inference/stochastic/test_bounds.py::test_"
LOCAL_IW = "LocalIW(particles={}, proposal='diagonal', covariance='full', steps=None)"
DRIVER = "inference/test_driver.py::test_"
EVIDENCE = f"{DRIVER}the_evidence_and_posterior_of_a_linear_gaussian_model_are_exact"
SKEWED = f"{DRIVER}a_skewed_posterior_matches_quadrature[importance-None]"
ANNEALING = "deep/test_linear.py::test_annealing_matches_the_closed_form_within_its_own_error"
RECIPE = "deep/train/test_recipe.py::test_"
WARM_UP = f"{RECIPE}at_full_weight_the_warm_up_has_the_elbos_gradient"
RECENTRING = f"{RECIPE}recentring_standardises_wide_chains_and_changes_no_output"
GEWEKE = "montecarlo/test_geweke.py::test_"
CONSTANTS = "model/test_constants.py::test_"
PADDING = "inference/stochastic/test_padding.py::test_"
ONE_PARTICLE = f"{BOUNDS}one_particle_gives_the_elbo[{LOCAL_IW.format(1)}]"
MINIBATCHES = f"{BOUNDS}minibatch_objectives_average_to_the_full_one[{LOCAL_IW.format(4)}]"
LINEAR_IN_WEIGHT = (
    "inference/stochastic/test_scaling.py::"
    "test_the_bound_and_its_trained_gradient_are_linear_in_the_batchs_weight"
)
EMPTY_SLOTS = f"{PADDING}a_deep_step_ignores_the_empty_slots"
LINK = f"{CONSTANTS}a_given_prior_has_its_links_jacobian"
KEYS = "montecarlo/test_keys.py::test_"
STEP_KEYS = "inference/stochastic/test_keys.py::test_"

BOUND = "inference/stochastic/bounds/bound.py"
LOCAL_IMPORTANCE = "inference/stochastic/bounds/local_importance.py"
HMC = "montecarlo/hmc.py"
ACCEPT_ALL = "noise.uniform < acceptance", "xp.isfinite(energy_error)"
JITTER_BY_MOVE_KEY = "uniform(jitter_key,", "uniform(move_key,"

# fmt: off
_BY_KIND = {
    "dropped Jacobian": [
        ("model/space.py", "constraints", "log_determinant += jnp.sum(",
         "log_determinant += 0 * jnp.sum(", CONSTRAINED),
        ("model/hierarchy.py", "theta", "position.dtype) + log_determinant", "position.dtype)",
         CONSTRAINED),
        ("model/hierarchy.py", "z", "value + log_determinant", "value", CONSTRAINED),
        ("interop/numpyro/sites.py", "NumPyro's sites", "term += self.values.pop(",
         "term += 0 * self.values.pop(", f"{NUMPYRO}[groups last, masked]"),
        ("mixed/build/priors.py", "the design's basis", "np.linalg.slogdet(matrix)[1]", "0.0",
         DEFAULT_PRIOR),
        ("mixed/build/priors.py", "scales", "+ self.tilt) * x", ") * x",
         DEFAULT_PRIOR),
        ("mixed/build/priors.py", "correlations", "b = lkj.shape",
         "b = lkj.shape - 1", DEFAULT_PRIOR),
        ("mixed/build/priors.py", "a log link", "(xp.exp(x)) + x", "(xp.exp(x))",
         f"{LINK}[log]"),
        ("mixed/build/priors.py", "a logit link", " + log_logistic(x)", "",
         f"{LINK}[logit]"),
        ("mixed/build/assembly.py", "the response's unit", " - response.total() * math.log(unit)",
         "", REML),
        ("mixed/fitting.py", "REML's flat prior",
         " + np.linalg.slogdet(mixed.parameters.to_coefficients)[1]", "", REML),
        ("integrate/ep/linear.py", "REML's integral",
         " + np.log(root.diagonal(0, -2, -1)).sum(-1)", "", REML),
        ("mixed/families/continuous.py", "a logged response", "constant - logs",
         "constant - 0 * logs", f"{FAMILY}[lognormal-log]"),
        ("inference/posterior/proposal/skewed.py", "the funnel", "np.sum(log_spread + np.log(slope",
         "np.sum(np.log(slope", f"{GEWEKE}chains_in_a_skewed_proposals_coordinates"),
        ("inference/posterior/chains.py", "standardising", "values + log_volume", "values",
         f"{GEWEKE}chains_in_a_skewed_proposals_coordinates"),
        ("integrate/grouped/importance.py", "the Laplace proposal", "(log_volume[None] - log_q)",
         "(-log_q)", EXACT),
        (LOCAL_IMPORTANCE, "a learned proposal", "log_p + q.log_volume[None]", "log_p",
         ONE_PARTICLE),
        (BOUND, "q in a local bound", "value += q.log_volume -", "value += -",
         ONE_PARTICLE),
        (BOUND, "q in a global bound", "log_prior + q.log_volume -", "log_prior -",
         ONE_PARTICLE.replace("LocalIW", "GlobalIW")),
        ("inference/posterior/gaussian.py", "the Gaussian tier", " + curvature.log_volume", "",
         EVIDENCE),
        ("inference/posterior/sampling.py", "standardised coefficients", "values + log_volume",
         "values",
         "inference/posterior/test_tiers.py::test_a_funnel_has_its_exact_spreads_and_evidence[importance]"),
        ("inference/stochastic/mcmc_em.py", "the evidence", "found.curvature.log_volume", "0",
         "inference/stochastic/test_mcmc_em.py::"
         "test_with_priors_it_finds_the_marginal_mode_and_a_short_plain_run_is_not_ok"),
        ("deep/postfit/posteriors.py", "annealing's proposal", "log_p + proposal.log_volume[None]",
         "log_p", ANNEALING),
        ("deep/scaling.py", "the data's units", "np.log(self.units[1]))", "0 * self.units[1])",
         ANNEALING),
        ("deep/train/kl_warm_up.py", "the KL term", " / 2 - q.log_volume", " / 2", WARM_UP),
    ],
    "missing log K": [
        ("integrate/grouped/importance.py", "plain weights",
         "end.normal_weight, settings.number.astype(dtype)", "end.normal_weight, 1", UNBIASED),
        ("integrate/grouped/importance.py", "calibrated weights", "calibrated, end.normal_weight,",
         "calibrated, end.normal_weight / settings.number,", EXACT),
        (LOCAL_IMPORTANCE, "a bound", "value = jnp.sum(log_mean_exp(log_weights)",
         "value = jnp.sum(jax.nn.logsumexp(log_weights, axis=0)",
         "inference/stochastic/test_contract.py::test_the_weights_are_unbiased[local-iw-diagonal]"),
        ("montecarlo/weights.py", "the mean weight", " - math.log(len(log_weights))", "", EVIDENCE),
        ("inference/posterior/tiers.py", "a mixture of proposals", " + math.log(len(proposals))",
         "", SKEWED),
        ("deep/postfit/posteriors.py", "annealing's chains", "[log_mean_exp(log_weights),",
         "[np.logaddexp.reduce(log_weights),", ANNEALING),
    ],
    "M/S inside the logarithm": [
        (BOUND, "the value, as a factor", "weight * groups.value",
         "groups.value + batch.filled.sum() * jnp.log(weight)", MINIBATCHES),
        (BOUND, "the value, as a power", "weight * groups.value",
         "jnp.sum(log_mean_exp(weight * groups.log_weights))", MINIBATCHES),
        (BOUND, "the gradient", "weight * groups.surrogate",
         "local_bound(density._replace(log_joint=lambda *x: weight * "
         "density.log_joint(*x)), local, noise.z, schedule, is_learned=is_learned).surrogate",
         LINEAR_IN_WEIGHT),
    ],
    "reused key": [
        (HMC, "momentum and test", "accept_key = jax.random.split(move_key)",
         "accept_key = move_key, move_key", f"{GEWEKE}metropolis_with_a_wrong_force"),
        ("montecarlo/ais.py", "every rung", "jax.random.fold_in(key, count)",
         "jax.random.fold_in(key, 0)", f"{GEWEKE}tempering_at_the_target"),
        (HMC, "tempering's jitter and move", *JITTER_BY_MOVE_KEY,
         f"{GEWEKE}tempering_at_the_target"),
        (HMC, "persistent chains' jitter and move", *JITTER_BY_MOVE_KEY,
         f"{GEWEKE}persistent_chains_with_a_dense_mass"),
        ("inference/posterior/nuts.py", "thinned steps", "jax.random.fold_in(key, index)", "key",
         f"{GEWEKE}nuts_with_thinning"),
        ("inference/posterior/nuts.py", "every chain", "rng.integers(2**63, size=CHAINS)",
         "[rng.integers(2**63)] * CHAINS",
         f"{KEYS}each_chain_and_segment_of_nuts_has_a_seed_of_its_own"),
        ("inference/stochastic/trainer.py", "every step", "fold_in(key, plan.counter)",
         "fold_in(key, 0)", f"{STEP_KEYS}each_step_of_a_point_estimate_has_a_key_of_its_own"),
        ("inference/stochastic/bounds/training.py", "every step",
         "rng.integers(2**63, size=len(batch))", "np.full(len(batch), rng.integers(2**63))",
         f"{STEP_KEYS}each_draw_of_a_bound_has_fresh_particles"),
        ("inference/stochastic/bounds/draws.py", "every batch", "(seeds[step]), index)",
         "(seeds[step]), 0)", f"{STEP_KEYS}each_batch_and_draw_of_z_has_fresh_particles"),
        ("inference/stochastic/bounds/draws.py", "noise and resampling", "categorical(keys[0],",
         "categorical(keys[1],", f"{STEP_KEYS}each_batch_and_draw_of_z_has_fresh_particles"),
        ("montecarlo/logistic.py", "every group", "_mix(identity)", "_mix(0 * identity)", UNBIASED),
        ("montecarlo/streams.py", "every purpose", "[seed, *purpose.encode()]", "seed",
         f"{KEYS}each_purpose_has_a_stream_of_its_own"),
    ],
    "no accept test": [
        (HMC, "HMC on the host", *ACCEPT_ALL, f"{GEWEKE}hamiltonian_on_the_host"),
        (HMC, "theta's chains", *ACCEPT_ALL, f"{GEWEKE}chains_in_a_skewed_proposals_coordinates"),
        (HMC, "compiled HMC", *ACCEPT_ALL, f"{GEWEKE}metropolis_with_a_wrong_force"),
        (HMC, "tempering", *ACCEPT_ALL, f"{GEWEKE}tempering_at_the_target"),
        (HMC, "persistent chains", *ACCEPT_ALL, f"{GEWEKE}persistent_chains_with_a_dense_mass"),
        ("inference/posterior/nuts.py", "the trajectory's end", "return state, carried[1] +",
         "z = info.trajectory_rightmost_state; return type(state)(z[0], *z[2:]), carried[1] +",
         f"{GEWEKE}nuts_with_thinning"),
        ("integrate/ep/effects.py", "several factors", "len(root)) > threshold",
         "len(root)) > -np.inf",
         f"{GEWEKE}the_metropolis_refinement_of_several_factors_effects"),
    ],
    "unmasked padding": [
        ("model/layout.py", "a lane's rows", "step < chunk.length", "chunk.length > 0", EXACT),
        ("model/layout.py", "a spread group's prior", "chunk.covariates, chunk.leads)",
         "chunk.covariates, chunk.length > 0)", EXACT),
        ("model/groups.py", "a whole group's rows", "mask = position < self.sizes[:, None]",
         "mask = position < np.inf * self.sizes[:, None]",
         "interop/test_hierarchy.py::test_a_whole_group_likelihood_sees_its_rows_in_order"),
        ("model/batches.py", "a batch's rows", "jnp.where(batch.present, terms, 0)", "terms",
         ONE_PARTICLE),
        ("integrate/grouped/linear/layout.py", "a formula's segments", "(place < length)",
         "(place >= 0)",
         "integrate/grouped/linear/test_density.py::test_a_gaussian_response_has_its_closed_form"),
        ("integrate/grouped/contract.py", "a block's particles",
         "(index < settings.number)[:, None]", "(index >= 0)[:, None]", UNBIASED),
        ("inference/stochastic/proposals/amortised.py", "an encoder's rows",
         "embedded * present[None]", "embedded",
         f"{PADDING}an_encoder_ignores_the_rows_that_pad_a_short_group"),
        (LOCAL_IMPORTANCE, "a bound's slots", "jnp.where(density.filled[None], ratio, 0)",
         "ratio", MINIBATCHES),
        (LOCAL_IMPORTANCE, "the weighted gradient", "axis=0) * density.filled[None]",
         "axis=0)", f"{EMPTY_SLOTS}[iwae]"),
        ("inference/stochastic/bounds/local_annealing.py", "annealing's control",
         "q.score(shadow) * filled", "q.score(shadow)", f"{EMPTY_SLOTS}[ais]"),
        ("inference/stochastic/persistent_chains.py", "the mass",
         "(target.filled & jnp.isfinite(squares))", "jnp.isfinite(squares)",
         f"{EMPTY_SLOTS}[chains]"),
        ("inference/stochastic/persistent_chains.py", "stochastic EM",
         "jnp.where(filled, values, 0)", "values", f"{EMPTY_SLOTS}[chains]"),
        ("deep/train/kl_warm_up.py", "the warm-up",
         "jnp.where(batch.filled, fit - plan.setting * kl, 0)", "(fit - plan.setting * kl)",
         f"{EMPTY_SLOTS}[warm-up]"),
        ("deep/model.py", "a deep batch", "np.arange(slots) < np.array(",
         "np.arange(slots) < slots + np.array(",
         f"{PADDING}each_example_fills_one_slot_of_the_deep_batches"),
        ("deep/model.py", "missing cells", "jnp.where(observed, terms, 0)", "terms", ANNEALING),
        ("deep/train/recentring.py", "recentring", "[filled[rows]]", "[np.ones_like(filled[rows])]",
         RECENTRING),
    ],
}
# fmt: on
BUGS = [Bug(kind, *each) for kind, bugs in _BY_KIND.items() for each in bugs]
