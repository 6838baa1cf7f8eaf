# Fit a panel's CSV with glmmTMB on two threads, and print the estimates as JSON.
# Usage: Rscript peers.R FORMULA FAMILY CSV
arguments <- commandArgs(trailingOnly = TRUE)
table <- data.table::fread(arguments[3])
table$g <- factor(table$g)
fit <- glmmTMB::glmmTMB(
  as.formula(arguments[1]),
  data = table,
  family = if (arguments[2] == "poisson") poisson() else binomial(),
  control = glmmTMB::glmmTMBControl(parallel = 2)
)
covariance <- glmmTMB::VarCorr(fit)$cond$g
correlation <- attr(covariance, "correlation")
estimates <- c(glmmTMB::fixef(fit)$cond, attr(covariance, "stddev"), correlation[lower.tri(correlation)])
cat(jsonlite::toJSON(list(estimates = unname(estimates)), digits = NA), "\n")
