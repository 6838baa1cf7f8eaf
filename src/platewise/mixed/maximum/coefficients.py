from platewise.mixed.coefficients import Coefficients, t_quantile  # noqa: F401
