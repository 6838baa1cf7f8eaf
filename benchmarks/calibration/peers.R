# Fit each set in a CSV with glmer, and print its 95% limits: Wald's for the coefficients, and the
# profile's for the sd. A limit that lme4 cannot find is missing.
# Usage: Rscript peers.R CSV
table <- data.table::fread(commandArgs(trailingOnly = TRUE)[1])
for (rows in split(table, by = "set")) {
  fit <- suppressMessages(suppressWarnings(lme4::glmer(y ~ x + (1 | g), rows, binomial())))
  wald <- tryCatch(confint(fit, "beta_", method = "Wald"), error = function(e) matrix(NA, 2, 2))
  scale <- tryCatch(
    suppressMessages(suppressWarnings(confint(fit, "theta_", quiet = TRUE))),
    error = function(e) c(NA, NA)
  )
  cat(t(rbind(wald, scale)), "\n")
}
