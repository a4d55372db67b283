"""How OR-tools' CP-SAT is run."""

from ortools.sat.python import cp_model


def solve_model(model: cp_model.CpModel, effort: float) -> cp_model.CpSolver | None:
    """The solver, if it found a solution. `effort` is in CP-SAT's deterministic seconds.

    That limit, one worker and a fixed seed make the answer the same on every machine.
    """
    solver = cp_model.CpSolver()
    solver.parameters.num_workers = 1
    solver.parameters.random_seed = 0
    solver.parameters.max_deterministic_time = effort
    solver.parameters.cp_model_probing_level = 0
    solver.parameters.symmetry_level = 0
    solver.parameters.catch_sigint_signal = False
    status = solver.solve(model)
    if status == cp_model.MODEL_INVALID:
        raise RuntimeError(f"CP-SAT refuses the model: {model.validate()}")
    return solver if status in (cp_model.OPTIMAL, cp_model.FEASIBLE) else None
