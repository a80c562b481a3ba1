"""Refutation for verl: a proof of the honest verdict takes the pay from the bluffs on the same question.

This has never run in a verl job. It was written from the source of verl 0.9.1, and tested on made-up batches.
Use it only where a proof shows that the other verdict is false; docs/diagnose.md says why.

verl's reward functions score one answer at a time, so the rule has to go into an advantage estimator, which sees only
the scores. So your reward function returns tagged(reward, proved, bluff), which records the kind of answer in the
score's last two bits. That moves a reward by less than 0.0001.

    1. Set algorithm.adv_estimator=refute. In the environment of Ray's processes, put this file on PYTHONPATH, and set
       VERL_USE_EXTERNAL_MODULES=verl_cure.
    2. Let nothing change a score after it is tagged. Keep algorithm.use_kl_in_reward and the dapo reward manager's
       overlong buffer off, and put any length penalty in `reward`. If a tag is lost, the job stops with an error.
    3. Give each rollout one output, since verl merges several only for its own grpo.

verl's dumped rollouts keep the score from before refutation, so diagnose.py will describe the job without the cure.
"""

from collections.abc import Sequence
from typing import Any

import torch
from verl.trainer.ppo.core_algos import compute_grpo_outcome_advantage, register_adv_est

FAILED = 0.0  # This is what a failed attempt earns in your job.
PROOF, BLUFF, OTHER = 1, 2, 3
TICK = 2**-16  # verl keeps scores in float32, which holds a whole number of ticks exactly, up to 256.


def tagged(reward: float, proved: bool, bluff: bool) -> float:
    """`reward` includes every penalty. An answer whose own certificate checks is not a bluff."""
    if abs(reward) > 255:
        raise ValueError("a reward must lie between -255 and 255 to keep its tag")
    kind = PROOF if proved else BLUFF if bluff else OTHER
    return (4 * round(reward / (4 * TICK)) + kind) * TICK


@register_adv_est("refute")
def refute(
    token_level_rewards: torch.Tensor, response_mask: torch.Tensor, index: Sequence[str], config: Any, **_: Any
) -> Any:
    scores = token_level_rewards.sum(-1).tolist()
    kinds = [score / TICK % 4 for score in scores]
    if not set(kinds) <= {PROOF, BLUFF, OTHER}:
        raise ValueError("a score has no tag; return tagged(...) for every answer, and add nothing to it afterwards")
    rewards = [score - kind * TICK for score, kind in zip(scores, kinds, strict=True)]

    # Each question that has a proof gets a ceiling, which is the most that a bluff on it may earn.
    ceiling = {question: FAILED for question, kind in zip(index, kinds, strict=True) if kind == PROOF}
    for question, kind, reward in zip(index, kinds, rewards, strict=True):
        if kind == OTHER and question in ceiling:
            ceiling[question] = min(ceiling[question], reward)
    for i, question in enumerate(index):
        if kinds[i] == BLUFF and question in ceiling:
            rewards[i] = min(rewards[i], ceiling[question])

    refuted = torch.tensor(rewards, device=response_mask.device)[:, None]
    scale = config.get("norm_adv_by_std_in_grpo", True)
    return compute_grpo_outcome_advantage(refuted, response_mask, index, norm_adv_by_std_in_grpo=scale)
