"""Older names of a family's methods."""
# ruff: noqa: ANN001, ANN201


def read(formula, table, family, state):
    return family.read(formula, table, state)


def trial_columns(formula, family):
    return family.response_type.columns_to_draw(formula)


def trials(formula, table, family):
    return family.draw_arguments(formula, table)[0][:, 0]
