"""Write a SmolLM2 model from the hub as the one file that llama.cpp serves. It needs `pip install gguf`.

    python experiments/audit_gguf.py HuggingFaceTB/SmolLM2-135M-Instruct smollm2.gguf

conda-forge's llama.cpp ships no converter. This one knows SmolLM2 alone. It writes 32-bit floats, so that the server
holds exactly the weights that the trainers do, and it reads one tensor at a time to save memory.
"""

import argparse
import json
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import snapshot_download


def describe_model(writer: gguf.GGUFWriter, config: dict) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)


def describe_tokenizer(writer: gguf.GGUFWriter, folder: Path, config: dict) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_text("utf-8"))
    ids = tokenizer["model"]["vocab"]
    tokens = sorted(ids, key=ids.get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)  # The chat template writes the opening token itself.
    writer.add_chat_template(json.loads((folder / "tokenizer_config.json").read_text("utf-8"))["chat_template"])


def add_weights(writer: gguf.GGUFWriter, path: Path, config: dict) -> None:
    """A safetensors file is the header's length in 8 bytes, the header in JSON, and then the tensors."""
    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(header_size))
    header.pop("__metadata__", None)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, entry in header.items():
        if entry["dtype"] != "BF16":
            raise SystemExit(f"error: {name} is stored as {entry['dtype']}, and SmolLM2's tensors are BF16")
        start, end = entry["data_offsets"]
        bits = np.fromfile(path, np.uint16, count=(end - start) // 2, offset=8 + header_size + start)
        # A bfloat16 is the upper half of a float32.
        weight = (bits.astype(np.uint32) << 16).view(np.float32).reshape(entry["shape"])
        if "q_proj" in name or "k_proj" in name:
            # Rotary positions pair a head's two halves in transformers, and neighbouring rows in llama.cpp.
            heads = config["num_attention_heads" if "q_proj" in name else "num_key_value_heads"]
            weight = weight.reshape(heads, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a SmolLM2 id on the hub")
    parser.add_argument("out", help="the .gguf file to write")
    flags = parser.parse_args()
    needed = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
    folder = Path(snapshot_download(flags.model, allow_patterns=needed))
    config = json.loads((folder / "config.json").read_text("utf-8"))
    writer = gguf.GGUFWriter(flags.out, "llama", use_temp_file=True)
    describe_model(writer, config)
    describe_tokenizer(writer, folder, config)
    add_weights(writer, folder / "model.safetensors", config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
