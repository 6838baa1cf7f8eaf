# Fit a CSV with lme4 or with glmmTMB on two threads, and print the result as JSON.
# Usage: Rscript peers.R lme4|glmmTMB FORMULA FAMILY CSV
arguments <- commandArgs(trailingOnly = TRUE)
formula <- as.formula(arguments[2])
table <- data.table::fread(arguments[4])
binary <- arguments[3] == "bernoulli"
if (arguments[1] == "glmmTMB") {
  control <- glmmTMB::glmmTMBControl(parallel = 2)
  fit <- glmmTMB::glmmTMB(formula, table, if (binary) binomial() else gaussian(), control = control)
  fixed <- glmmTMB::fixef(fit)$cond
  scales <- glmmTMB::VarCorr(fit)$cond
} else {
  # lme4 is fastest with this optimiser, and without its check of the derivatives.
  if (binary) {
    control <- lme4::glmerControl(optimizer = "nloptwrap", calc.derivs = FALSE)
    fit <- lme4::glmer(formula, table, binomial(), control = control)
  } else {
    fit <- lme4::lmer(formula, table, REML = FALSE, control = lme4::lmerControl(calc.derivs = FALSE))
  }
  fixed <- lme4::fixef(fit)
  scales <- lme4::VarCorr(fit)
}
estimates <- c(fixed, sqrt(unlist(scales)[c("a", "b")]), if (!binary) sigma(fit))
answer <- list(estimates = unname(estimates), log_likelihood = as.numeric(logLik(fit)))
cat(jsonlite::toJSON(answer, digits = NA, auto_unbox = TRUE), "\n")
