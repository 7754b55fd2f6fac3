"""A mixture of experts in operators that the tracer knows. The export is still compared with the library's own."""

from typing import Any

import torch


def each_expert_in_turn(experts: Any, tokens: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> Any:
    """What transformers' grouped product gives. `chosen` and `weights` have a column for each of a token's experts."""
    first = "gate_up_proj" if experts.has_gate else "up_proj"
    activation = experts._apply_gate if experts.has_gate else experts.act_fn
    choices, places, results = chosen.reshape(-1), [], []
    for expert in range(experts.num_experts):
        place = torch.nonzero(choices == expert).reshape(-1)
        rows = tokens.index_select(0, torch.div(place, chosen.shape[-1], rounding_mode="trunc"))
        places.append(place)
        results.append(_linear(experts, "down_proj", expert, activation(_linear(experts, first, expert, rows))))
    outputs = torch.cat(results).index_select(0, torch.cat(places).argsort())
    if experts.has_post_expert_norm:
        outputs = experts._apply_post_expert_norm(outputs, choices)
    return (outputs.reshape(-1, chosen.shape[-1], tokens.shape[-1]) * weights.unsqueeze(-1)).sum(1)


def _linear(experts: Any, name: str, expert: int, rows: torch.Tensor) -> Any:
    matrix = getattr(experts, name)[expert]
    product = rows @ (matrix if experts.is_transposed else matrix.t())
    return product + getattr(experts, f"{name}_bias")[expert] if experts.has_bias else product
