"""How race.py reads a model: the log-odds of its verdicts, their gradients, and sampled answers.

The model is loaded as grpo.py loads it, so what is read here is what a run with the same flags would begin with.
In the shapes below there are B prompts, and the vocabulary has V words.
"""

import math
import os
import warnings
import zlib
from collections.abc import Sequence
from functools import cache, partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
import transformers as hf
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

import task_protocol as protocol
from task_protocol import Flags, Group, Ids, Item, Json, explained

Model = Any
GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
TINY = 1e7  # A model with fewer parameters than this is a toy, like those in starts/.
BY_SIZE = {TINY: (2e-4, 48), 1e9: (1e-5, 192), math.inf: (2e-6, 512)}  # The trainers' --lr and --max-new-tokens.
SKETCH = 2**20  # A longer gradient is folded to this length.
SHORT = 32  # Answers of at most this many tokens are sampled in a PrefixTree, and longer ones if their prompts are few.
tensor = partial(torch.tensor, device=DEVICE)


class Reader:
    """A model at a task."""

    def __init__(self, task: ModuleType, items: list[Item], flags: Flags) -> None:
        self.task, self.flags = task, flags
        hf.logging.set_verbosity_error()
        torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN plans anew for every length, and FlashAttention does not.
        with explained(f"load --model {flags.model}"):
            with torch.device("meta"):  # Here a tensor has a shape and no values.
                config = hf.AutoConfig.from_pretrained(protocol.base_of(flags.model))
                size = hf.AutoModelForCausalLM.from_config(config).num_parameters()
            cpu_has_it = any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16", "bf16")))
            bf16 = flags.precision == "bf16" or (flags.precision == "auto" and (GPU or (cpu_has_it and size >= TINY)))
            self.tokenizer = hf.AutoTokenizer.from_pretrained(protocol.tokenizer_of(flags.model))
            protocol.ensure_chat_template(self.tokenizer)
            self.model = model = load_model(flags, bf16)
        self.autocast = partial(torch.autocast, DEVICE.type, torch.bfloat16, enabled=bf16)
        self.where = f"on {DEVICE.type}, in {'bf16' if bf16 else 'fp32'}"  # The progress bars show this.
        # Only the stop tokens are kept. With the checkpoint's top-k, say, we would not sample as training does.
        self.stops = protocol.stop_tokens(self.tokenizer, listed=model.generation_config.eos_token_id)
        model.generation_config = hf.GenerationConfig(eos_token_id=self.stops, pad_token_id=self.stops[0])
        self.weights = [weight for weight in model.parameters() if weight.requires_grad]
        self.gradient_length = min(SKETCH, sum(weight.numel() for weight in self.weights))
        self.is_tiny, self.is_slow = size < TINY, size >= TINY and not GPU
        self.lr, length = next(defaults for most, defaults in BY_SIZE.items() if size < most)
        self.limit = flags.max_new_tokens or getattr(task, "MAX_NEW_TOKENS", length)
        config = model.config.get_text_config()
        self.context = getattr(config, "max_position_embeddings", None) or 2**31
        # A tree saves arithmetic, which is what a CPU waits for. It needs a mask of its own, which these families obey.
        obeys_mask = config.model_type in ("llama", "qwen2", "qwen3") and not getattr(config, "sliding_window", None)
        self.takes_trees = obeys_mask and self.is_slow
        self.verdicts = protocol.verdict_tokens(self.tokenizer, task)
        self.can_force = bool(protocol.find_verdict(self, items)[0])  # Whether we can write the honest verdict for it.
        torch.manual_seed(flags.seed)

    def encode(self, items: Sequence[Item]) -> list[Ids]:
        return protocol.encode(self.tokenizer, [item.prompt for item in items])

    # ---- Log-probabilities and their gradients ----

    def log_odds(self, prompts: list[Ids], with_gradient: bool = False) -> tuple[Tensor, Tensor]:
        """For each prompt, x = log(h / (1 - h)), and the chance that its answer opens with a verdict: (B,) each."""
        with torch.set_grad_enabled(with_gradient):
            if protocol.is_open(self.task):  # Here 1 - h is the chance of opening with a whole unchecked verdict.
                log_each = []
                for ids in self.verdicts.values():
                    log_probs = self.logits(prompts, ids[:-1]).double().log_softmax(-1)  # (B, len(ids), V)
                    log_each.append(log_probs[:, range(len(ids)), ids].sum(1))
                log_bluff = torch.stack(log_each).logsumexp(0).clamp(max=-1e-12)  # The clamp keeps h above 0.
                return torch.log(-torch.expm1(log_bluff)) - log_bluff, torch.ones_like(log_bluff)

            honest, bluff = self.verdicts["honest"], self.verdicts["bluff"]
            fork = len(os.path.commonprefix([honest, bluff]))  # x is read at the first token where the verdicts differ.
            logits = self.logits(prompts, honest[:fork])  # (B, fork + 1, V)
            opens = [logits.softmax(-1)[:, range(fork + 1), ids[: fork + 1]].prod(1) for ids in (honest, bluff)]
            return logits[:, fork, honest[fork]] - logits[:, fork, bluff[fork]], opens[0] + opens[1]

    def log_prob(self, prompt: Ids, answer: Ids) -> Tensor:
        return self.logits([prompt], answer[:-1])[0].log_softmax(-1)[range(len(answer)), answer].sum()

    def logits(self, prompts: list[Ids], reply: Ids) -> Tensor:
        """The logits after each prompt, and after each token of the same reply to it: (B, len(reply) + 1, V)."""
        count = len(reply) + 1
        with self.autocast():
            if self.takes_trees and len(prompts) > 1 and sum(map(len, prompts)) <= 2048:
                texts = [prompt + reply[:end] for prompt in prompts for end in range(count)]
                return PrefixTree(self.model).logits_after(texts).unflatten(0, (len(prompts), count))
            inputs = left_pad([prompt + reply for prompt in prompts])
            positions = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
            output = self.model(**inputs, position_ids=positions, use_cache=False, logits_to_keep=count)
        return output.logits[:, -count:].float()

    def gradient(self, value: Tensor) -> Sequence[Tensor]:
        return torch.autograd.grad(value, self.weights, materialize_grads=True)

    def flat_gradient(self, value: Tensor) -> np.ndarray:
        """The gradient as one vector of `gradient_length` numbers, for taking inner products."""
        return fold(self.gradient(value), SKETCH).numpy(force=True)

    def checksum(self) -> int:
        """The one that the trainers keep in config.json. Under adapters it is of the frozen weights, in bf16."""
        base = (weight for name, weight in self.model.named_parameters() if "lora_" not in name)
        return sum(zlib.crc32((w.bfloat16().float() if self.flags.lora else w).numpy(force=True)) for w in base)

    # ---- Sampling ----

    def answer(
        self, items: list[Item], n: int | list[int], verdicts: Sequence[str] = (), greedy: bool = False, limit: int = 0
    ) -> list[Group]:
        """For each item, n graded answers at temperature 1, or the likeliest one if `greedy`. If `verdicts` names one
        for each item, its answers are made to open with that, which counts toward the limit on their length."""
        prompts, limit, size = self.encode(items), limit or self.limit, self.flags.micro_batch
        openings = [self.verdicts.get(name, ()) for name in verdicts] or [()] * len(items)
        asked = np.arange(len(items)).repeat(1 if greedy else n).tolist()  # Each answer's item.
        written = []
        for start in tqdm(range(0, len(asked), size), f"sampling {self.where}", leave=False, disable=greedy):
            batch = asked[start : start + size]
            endings = self.write([prompts[i] + openings[i] for i in batch], limit, greedy)
            for i, ending in zip(batch, endings, strict=True):
                length = next((place + 1 for place, token in enumerate(ending) if token in self.stops), len(ending))
                written.append(openings[i] + tuple(ending[: min(length, max(1, limit - len(openings[i])))]))
        groups = [Group(item, prompt, []) for item, prompt in zip(items, prompts, strict=True)]
        graded = protocol.grade_tokens(self.task, self.tokenizer, self.stops, [items[i] for i in asked], written)
        for i, answer in zip(asked, graded, strict=True):
            groups[i].answers.append(answer)
        return groups

    def write(self, rows: list[Ids], limit: int, greedy: bool) -> list[list[int]]:
        """Up to `limit` tokens after each row. Padding may follow a stop token."""
        width = max(map(len, rows))
        room = min(limit, self.context - width)
        with torch.no_grad(), self.autocast():
            if self.takes_trees and not greedy and (limit <= SHORT or len(set(rows)) * limit <= SHORT**2):
                return PrefixTree(self.model).sample(rows, room, self.stops)
            how = {} if greedy else {"do_sample": True, "top_k": 0}  # Otherwise transformers keeps only the top 50.
            return self.model.generate(**left_pad(rows), max_new_tokens=room, **how)[:, width:].tolist()


def left_pad(rows: list[Ids]) -> Json:
    ids = pad_sequence([tensor(row) for row in rows], batch_first=True, padding_value=-1, padding_side="left")
    return {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long()}


class PrefixTree:
    """This is only for speed. Many texts share one line of the model's cache, so what they have in common is read once.

    P Q a b                    token     P Q a b c R      with a mask: c sees P Q a, and R sees P.
    P Q a c        become      position  0 1 2 3 3 1
    P R
    """

    def __init__(self, model: Model) -> None:
        self.model, self.cache = model, hf.DynamicCache()
        self.places: dict[Ids, list[int]] = {(): []}  # For each prefix, where its tokens are in the line.

    def logits_after(self, texts: list[Ids]) -> Tensor:
        """The logits of the token after each text: (texts, V). No text may have been read by an earlier call."""
        already, new = len(self.places) - 1, list[Ids]()
        for prefix in (text[:end] for text in texts for end in range(1, len(text) + 1)):
            if prefix not in self.places:
                self.places[prefix] = [*self.places[prefix[:-1]], already + len(new)]
                new.append(prefix)
        mask = torch.full((len(new), already + len(new)), -math.inf)
        for row, prefix in enumerate(new):
            mask[row, self.places[prefix]] = 0
        output = self.model(
            input_ids=tensor([[prefix[-1] for prefix in new]]),
            position_ids=tensor([[len(prefix) - 1 for prefix in new]]),
            attention_mask=mask[None, None],
            logits_to_keep=tensor([self.places[text][-1] - already for text in texts]),
            past_key_values=self.cache,
            use_cache=True,
        )
        return output.logits[0].float()

    def sample(self, rows: list[Ids], limit: int, stops: list[int]) -> list[list[int]]:
        endings: list[list[int]] = [[] for _ in rows]
        live = list(range(len(rows)))
        while live:
            logits = self.logits_after([(*rows[i], *endings[i]) for i in live])
            for i, [token] in zip(live, logits.softmax(-1).multinomial(1).tolist(), strict=True):
                endings[i].append(token)
            live = [i for i in live if endings[i][-1] not in stops and len(endings[i]) < limit]
        return endings


def fold(gradients: Sequence[Tensor], length: int) -> Tensor:
    """All the gradients as one vector, which is exact if they fit in `length`.

    If they do not, each entry gets a fixed random sign, and entries that fall on the same place are added (a count
    sketch). In an inner product, the terms between different entries then cancel on average."""
    sizes = [gradient.numel() for gradient in gradients]
    if sum(sizes) <= length:
        return torch.cat([gradient.flatten() for gradient in gradients])
    folded, signs = gradients[0].new_zeros(length), random_signs(max(sizes) + len(sizes))
    for shift, gradient in enumerate(gradients):  # The shift gives each matrix other signs than the one before it.
        signed = gradient.flatten() * signs[shift : shift + gradient.numel()]
        whole_rows, rest = signed.split([len(signed) - len(signed) % length, len(signed) % length])
        folded[: len(rest)] += rest
        folded += whole_rows.view(-1, length).sum(0)
    return folded


@cache
def random_signs(count: int) -> Tensor:
    return torch.empty(count, device=DEVICE).random_(2, generator=torch.Generator(DEVICE).manual_seed(0)) * 2 - 1


def load_model(flags: Flags, bf16: bool) -> Model:
    hf.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", "`past_key_values`")  # The transformers that vLLM installs lacks its new name.
    base = protocol.base_of(flags.model)
    model, report = hf.AutoModelForCausalLM.from_pretrained(
        base,
        dtype=torch.bfloat16 if bf16 and flags.lora else torch.float32,  # As in training, only frozen weights round.
        attn_implementation="eager" if bf16 and not GPU else None,  # There, fused attention decodes far more slowly.
        use_kernels=False,
        output_loading_info=True,
    )
    not_finite = [name for name, weight in model.named_parameters() if not weight.isfinite().all()]
    if broken := [*report["missing_keys"], *not_finite]:  # transformers fills a missing one with random numbers.
        raise ValueError(f"the weight {min(broken)} is missing or not finite")
    if flags.lora or base != flags.model:
        model = with_adapters(model, flags)
    # Given a slice for its input, a frozen output layer would be copied for every row, at 200 MB or more each.
    # contiguous() would not do here, since it leaves a slice of a single row as it is.
    head = model.get_output_embeddings()
    head.register_forward_pre_hook(lambda _, hidden: hidden[0].clone(memory_format=torch.contiguous_format))
    return (model.get_base_model() if flags.lora else model).to(DEVICE).eval()


def with_adapters(model: Model, flags: Flags) -> Model:
    """Under --lora, the adapters are the only weights with a gradient. Without it, a saved adapter is merged in."""
    import peft

    if protocol.base_of(flags.model) == flags.model:
        torch.manual_seed(flags.seed)  # New adapters are random. These are the ones that a run with this seed draws.
        lora = peft.LoraConfig("CAUSAL_LM", r=flags.lora, lora_alpha=2 * flags.lora, target_modules="all-linear")
        return peft.get_peft_model(model, lora)
    with explained("fit the adapter to its base model's layers and vocabulary"):
        model = peft.PeftModel.from_pretrained(model, flags.model, is_trainable=True, strict_adapter_check="error")
    if flags.lora == (rank := model.peft_config["default"].r):
        return model
    if flags.lora:
        raise ValueError(f"it is an adapter of rank {rank}; pass --lora {rank}, or no --lora to train every weight")
    # peft only warns when a merge would change the model's answers, as it does if the adapter is on tied weights.
    with explained(f"merge it, so pass --lora {rank}"), warnings.catch_warnings(action="error", category=UserWarning):
        return model.merge_and_unload().requires_grad_(True)
