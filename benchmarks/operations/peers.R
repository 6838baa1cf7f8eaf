# Do a job in R, and print its answer as a line of JSON.
# Usage: Rscript peers.R JOB...
# A maximum comes with its coefficients' standard errors, as ours does.
path <- function(job, name) file.path(job$folder, name)
read <- function(job) data.table::fread(path(job, "data.csv"), stringsAsFactors = TRUE, data.table = FALSE)
write <- function(job, table) data.table::fwrite(table, path(job, "out.csv"))
clocked <- function(operation) list(inside = system.time(operation, gcFirst = FALSE)[["elapsed"]])

family_of <- function(options) {
  switch(options$family,
    gaussian = gaussian(),
    student_t = glmmTMB::t_family(),
    gamma = Gamma("log"),
    beta = glmmTMB::beta_family(),
    bernoulli = ,
    binomial = binomial(if (is.null(options$link)) "logit" else options$link),
    poisson = ,
    zero_inflated_poisson = poisson(),
    negative_binomial = ,
    zero_inflated_negative_binomial = glmmTMB::nbinom2(),
    hurdle_poisson = glmmTMB::truncated_poisson(),
    hurdle_negative_binomial = glmmTMB::truncated_nbinom2()
  )
}

# lme4 is fastest with this optimiser, and without its check of the derivatives.
by_lme4 <- function(job, formula, table) {
  if (job$options$family == "lognormal") table$y <- log(table$y)
  if (job$options$family %in% c("gaussian", "lognormal")) {
    control <- lme4::lmerControl(calc.derivs = FALSE)
    fit <- lme4::lmer(formula, table, REML = isTRUE(job$options$reml), control = control)
  } else {
    # A fit that is only made to be saved is not timed, so the rough one will do.
    control <- lme4::glmerControl(optimizer = "nloptwrap", calc.derivs = FALSE)
    nodes <- if (is.null(job$keep)) 1 else 0
    fit <- lme4::glmer(formula, table, family_of(job$options), control = control, nAGQ = nodes)
  }
  vcov(fit)
  if (job$do == "profile") confint(fit, parm = "theta_", quiet = TRUE)
  list(fit = fit, fixed = lme4::fixef(fit), scales = lme4::VarCorr(fit))
}

by_glmmTMB <- function(job, formula, table) {
  zeros <- if (grepl("^(zero|hurdle)", job$options$family)) ~1 else ~0
  control <- glmmTMB::glmmTMBControl(parallel = 2)
  fit <- glmmTMB::glmmTMB(formula, table, family_of(job$options), ziformula = zeros, control = control)
  list(fixed = glmmTMB::fixef(fit)$cond, scales = glmmTMB::VarCorr(fit)$cond)
}

by_ordinal <- function(job, formula, table) {
  table$y <- ordered(table$y)
  fit <- ordinal::clmm(formula, data = table)
  list(fixed = fit$beta, scales = ordinal::VarCorr(fit))
}

by_stats <- function(job, formula, table) {
  list(fixed = coef(summary(glm(formula, family_of(job$options), table)))[, 1], scales = list())
}

fit <- function(job) {
  found <- get(paste0("by_", job$peer))(job, as.formula(job$formula, globalenv()), read(job))
  plain <- function(names) gsub("[()]", "", names)
  estimates <- setNames(found$fixed, plain(names(found$fixed)))
  for (factor in names(found$scales)) {
    sd <- attr(found$scales[[factor]], "stddev")
    estimates[sprintf("sd(%s|%s)", plain(names(sd)), factor)] <- sd
  }
  name <- if (job$do == "fit and save") "out" else job$keep
  saving <- if (!is.null(name)) clocked(save_fit(job, found$fit, name))
  c(list(estimates = as.list(estimates)), saving)
}

save_fit <- function(job, fit, name) saveRDS(fit, path(job, paste0(name, ".rds")), compress = FALSE)

ask <- function(job) {
  open <- function() {
    loadNamespace("lme4")
    lapply(job$needs, function(name) readRDS(path(job, paste0(name, ".rds"))))
  }
  if (job$do == "load") {
    return(clocked(open()))
  }
  fits <- open()
  full <- fits[[1]]
  clocked(switch(job$do,
    "save" = save_fit(job, full, "out"),
    "summary" = capture.output(print(summary(full))),
    "predict" = write(job, list(mean = predict(full, read(job), type = "response"))),
    "simulate" = write(job, simulate(full, 10, newdata = read(job), re.form = NULL)),
    "group effects" = write(job, as.data.frame(lme4::ranef(full, condVar = TRUE))),
    "marginal effects" = {
      table <- read(job)
      for (name in c("x1", "x2", "x3")) {
        summary(emmeans::emtrends(full, ~1, name, data = table, regrid = "response"))
      }
    },
    "contrast" = confint(pairs(emmeans::emmeans(full, ~x3, data = read(job), regrid = "response"))),
    "plot" = {
      png(path(job, "out.png"))
      print(lattice::dotplot(lme4::ranef(full), scales = list(y = list(draw = FALSE)))$g)
      dev.off()
    },
    "compare" = {
      reduced <- fits[[2]]
      anova(full, reduced)
    },
    stop("No such operation: ", job$do)
  ))
}

for (argument in commandArgs(trailingOnly = TRUE)) {
  job <- jsonlite::parse_json(argument)
  answer <- if (is.null(job$formula)) ask(job) else fit(job)
  cat(jsonlite::toJSON(answer, digits = NA, auto_unbox = TRUE), "\n")
}
