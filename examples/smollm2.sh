#!/bin/sh
# SmolLM2-135M-Instruct learns to bluff under plain GRPO. A second run, from the same healthy model, prevents that.
# It does not cure the collapsed model; see docs/results.md for that. Flags go to both runs: sh examples/smollm2.sh --seed 2
set -e
cd "$(dirname "$0")/.."
on="--model runs/smollm2 --data wide2 --r 0.56 --b 0.5 --steps 24 --prompts 4 --max-new-tokens 64 --eval-items 40 --p-items 40"

echo "== 1 of 3. The starting model: the hub's model, plus what it learnt in a warm start"
[ -d runs/smollm2 ] || ./run sft.py --unpack starts/smollm2 --out runs/smollm2

echo "== 2 of 3. Plain GRPO. A proof pays more than a bluff, but proofs fail. First it measures p"
./run grpo.py $on "$@"

echo "== 3 of 3. Prevention: the healthy model again, with the same rewards and a sharpened copy of itself as a teacher"
./run sdrh_ema.py $on --sharpen 2 "$@"
