"""Whether published formulas fit, and reach lme4's maxima."""

TAKES = "minutes"
NEEDS = ""
