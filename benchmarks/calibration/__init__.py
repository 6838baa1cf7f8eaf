"""Coverage of posterior intervals on short binary groups, beside lme4's."""

TAKES = "minutes"
NEEDS = "R"
