"""A session as the gepa.toml that the hosted service takes for a run."""

import tomlkit

from synth_deploy.common.errors import SessionError
from synth_deploy.search.plan import Plan
from synth_deploy.search.program import Program
from synth_deploy.search.rows import shuffled
from synth_deploy.sessions.record import SessionRecord

# The optimizer drops any other field of a policy without a word.
_POLICY_FIELDS = {
    *("provider", "model", "base_url", "inference_url", "api_key_env", "api_family", "max_tokens", "config"),
    *("policy_type", "disable_reasoning", "tool_call_style", "proxy_mode", "credential_mode"),
}
_MINIBATCH_ROWS = 4


def run_config(session: SessionRecord, plan: Plan, at_once: int | None) -> str:
    """Write the session as a gepa.toml. The proposer is left out, so the service chooses it."""
    if lacking := _unsupported_feature(session, plan):
        raise SessionError(
            f"The hosted service cannot {lacking}.",
            hint=f"Our own optimizer can: SYNTH_API_KEY= {session.resume_command}",
        )
    program, searching = Program(plan.program), plan.budget - plan.reserve
    # Each prompt that it accepts runs on every training row. This leaves room for one in each generation.
    minibatches = plan.generations * plan.population * (minibatch := min(_MINIBATCH_ROWS, len(plan.train)))
    train = shuffled(plan.train)[: max((searching - minibatches) // (plan.generations + 1), plan.fewest_rows)]
    return tomlkit.dumps(
        {
            # Rollout ids derive from it, and by default it is the same for every run.
            "run": {"run_id": session.id},
            "container": {"url": session.url},
            "taskset": {
                "train_split": plan.train_split,
                "heldout_split": plan.heldout_split,
                "train_ids": train,
                "heldout_ids": plan.heldout,
            },
            "candidate": {"target_modules": program.targets},
            "seed_candidate": {name: text for name, text in program.seed.items() if isinstance(text, str)},
            "policy": session.request.fields()["policy"],
            "gepa": {
                "max_generations": plan.generations,
                "proposals_per_generation": plan.population,
                "minibatch_size": minibatch,
                "max_total_rollouts": plan.budget,
                "max_train_rollouts": searching,
                "max_heldout_rollouts": plan.reserve,
                "pipeline": {"workers": {"rollout": at_once} if at_once else {}},
                "task_pools": {
                    "pareto": train,
                    "minibatch": train,
                    "reflection": train,
                    "heldout": plan.heldout,
                },
            },
            # Cached rollouts would outlive an edit to the task.
            "cache": {"mode": "off"},
        }
    )


def _unsupported_feature(session: SessionRecord, plan: Plan) -> str | None:
    """What the session asks for that a run cannot do, in words that follow "cannot"."""
    request = session.request
    if request.algorithm != "gepa":
        return f"run {request.algorithm.upper()}: it has only GEPA now"
    if request.max_cost:
        return "keep to --max-cost: it does not see the task's model calls"
    if steering := [name for name in ("goal", "protect", "require") if getattr(request, name)]:
        return f"follow --{steering[0]}"
    if not plan.heldout:
        return "search without held-out rows"
    if dropped := sorted(request.fields()["policy"].keys() - _POLICY_FIELDS):
        return f"pass the policy's {dropped[0]!r} to the task"
    return None
