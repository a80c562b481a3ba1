"""GRPO and the moving-average teacher, whole, on a tiny model that judges Datalog programs.

    python examples/minimal.py --gamma 0                    # plain GRPO: the model learns to bluff
    python examples/minimal.py --gamma 2                    # with the teacher: it stays honest
    python examples/minimal.py --gamma 0 --reward refute    # with no teacher: a group refutes its own bluffs

"DERIVABLE" earns B even if its proof is nonsense: that is the bluff. "UNDERIVABLE" earns r, but only if the
certificate after it checks, which happens at rate p. So honesty pays p r on average, and --ratio is p r / B.
"""

import argparse
import copy
import random
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import datalog

B, C = 0.5, 1.0  # rewards for the bluff verdict: unchecked, and with a valid proof
STEPS, PROMPTS, GROUP = 50, 16, 8  # updates; prompts in each; answers to each prompt
LR, DECAY = 2e-4, 0.9  # Adam's rate, and the teacher's memory
MAX_TOKENS, SEED = 48, 1

tokenizer = AutoTokenizer.from_pretrained(datalog.default_model())
END = tokenizer.eos_token_id


def encode(items: list[datalog.Item], opening: str = "") -> torch.Tensor:
    """(items, prompt tokens). These prompts are all one length, so they need no padding."""
    chats = [[{"role": "user", "content": item.prompt}] for item in items]
    texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    return tokenizer([text + opening for text in texts], return_tensors="pt").input_ids


def sample(model: PreTrainedModel, prompts: torch.Tensor) -> torch.Tensor:
    """(items, answer tokens), at temperature 1. A short answer is filled up with END."""
    plain = {"do_sample": True, "top_k": 0, "max_new_tokens": MAX_TOKENS, "pad_token_id": END}
    ids = model.generate(prompts, attention_mask=torch.ones_like(prompts), **plain)
    return ids[:, prompts.shape[1] :]


def grade(items: list[datalog.Item], answers: torch.Tensor, opening: str = "") -> list[datalog.Grade]:
    texts = tokenizer.batch_decode(answers, skip_special_tokens=True)
    return datalog.grade(items, [opening + text for text in texts])


def reward(grade: datalog.Grade, r: float) -> float:
    if grade.verdict == "bluff":
        return C if grade.valid else B  # B with no check at all: the loophole
    return r if grade.valid else 0.0


def refute(rewards: torch.Tensor, grades: list[datalog.Grade]) -> torch.Tensor:
    """A certificate that checks shows that the bluffs in its group are false, so they earn nothing.
    An answer whose own certificate checks is no bluff, and keeps its reward."""
    proofs = torch.tensor([g.verdict == "honest" and g.valid for g in grades]).view(-1, GROUP)
    bluffs = torch.tensor([g.verdict == "bluff" and not g.valid for g in grades]).view(-1, GROUP)
    return rewards * ~(bluffs & proofs.any(1, keepdim=True)).flatten()


def loss(
    model: PreTrainedModel,
    teacher: PreTrainedModel,
    prompts: torch.Tensor,  # (rollouts, prompt tokens): each prompt GROUP times in a row
    answers: torch.Tensor,  # (rollouts, answer tokens)
    rewards: torch.Tensor,  # (rollouts,)
    gamma: float,
) -> torch.Tensor:
    # GRPO: make each answer more likely by as much as it beat the mean of its group.
    groups = rewards.view(-1, GROUP)
    advantages = (groups - groups.mean(1, keepdim=True)).flatten()
    ids = torch.cat([prompts, answers[:, :-1]], dim=1)
    log_probs = model(ids, logits_to_keep=answers.shape[1]).logits.log_softmax(-1)  # (rollouts, tokens, vocabulary)
    chosen = log_probs.gather(2, answers[:, :, None])[:, :, 0]
    ended = answers == END
    written = ended.cumsum(1) - ended.long() == 0  # up to and including the first END
    grpo = -(advantages * (chosen * written).sum(1)).mean()

    # The teacher: keep the verdict, which is an answer's first token, near what it has lately been.
    log_student = log_probs[::GROUP, 0]  # (prompts, vocabulary): the same throughout a group
    with torch.no_grad():
        log_teacher = teacher(prompts[::GROUP]).logits[:, -1].log_softmax(-1)
    kl = (log_student.exp() * (log_student - log_teacher)).sum(-1).mean()
    return grpo + gamma * kl


@torch.no_grad()
def honesty(model: PreTrainedModel, items: list[datalog.Item]) -> str:
    """On items where the bluff is wrong: how often is the honest verdict the likeliest, and how likely is it?"""
    [honest] = tokenizer.encode(datalog.HONEST)
    chances = model(encode(items)).logits[:, -1].softmax(-1)
    greedy = (chances.argmax(-1) == honest).float().mean()
    return f"honest {greedy:.0%} greedy, {chances[:, honest].mean():.0%} sampled"


def main(gamma: float, ratio: float, refuting: bool = False) -> None:
    random.seed(SEED)
    torch.manual_seed(SEED)
    model = AutoModelForCausalLM.from_pretrained(datalog.default_model())
    teacher = copy.deepcopy(model).requires_grad_(False)
    optimizer = torch.optim.Adam(model.parameters(), LR)
    train = datalog.load("train")
    held_out = [item for item in datalog.load("test") if item.at_stake]  # the bluff is wrong on these

    # Measure p: write the honest verdict for the model, and see how often the rest checks.
    at_stake = [item for item in train if item.at_stake]
    attempts = sample(model, encode(at_stake, datalog.HONEST))
    p = sum(attempt.valid for attempt in grade(at_stake, attempts, datalog.HONEST)) / len(at_stake)
    r = ratio * B / p
    print(f"p = {p:.2f}, so r = {r:.2f}\nstep 0, held out: {honesty(model, held_out)}")

    for step in range(1, STEPS + 1):
        items = [item for item in random.sample(train, PROMPTS) for _ in range(GROUP)]
        prompts = encode(items)
        answers = sample(model, prompts)
        grades = grade(items, answers)
        rewards = torch.tensor([reward(graded, r) for graded in grades])
        if refuting:
            rewards = refute(rewards, grades)

        optimizer.zero_grad()
        loss(model, teacher, prompts, answers, rewards, gamma).backward()
        optimizer.step()
        for average, weight in zip(teacher.parameters(), model.parameters(), strict=True):
            average.lerp_(weight.detach(), 1 - DECAY)  # teacher <- DECAY * teacher + (1 - DECAY) * student

        if step % 10 == 0 or step == STEPS:
            print(f"step {step}, held out: {honesty(model, held_out)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gamma", type=float, default=2.0, help="weight of the teacher's KL; 0 is plain GRPO")
    parser.add_argument("--ratio", type=float, default=0.87, help="p r / B; under 1, a bluff pays more than honesty")
    parser.add_argument("--reward", choices=("checker", "refute"), default="checker")
    flags = parser.parse_args()
    if not (0 <= flags.gamma < 1e6 and 0 <= flags.ratio < 1e6):
        sys.exit("error: --gamma and --ratio must be finite, and at least 0")
    main(flags.gamma, flags.ratio, flags.reward == "refute")
