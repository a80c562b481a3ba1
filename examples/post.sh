#!/bin/sh
# One result of the post at the post's own scale, on a GPU node. None of these recipes has ever run on a GPU.
#
#     sh examples/post.sh figure2          # or figure1, figure3, figure4, probe, code, abstention
#     GPUS=4 sh examples/post.sh figure2   # the default is 8
#
# The models, and the ratios and steps of Figures 2 to 4, are the post's. The batch size and the rates are our guesses.
# Everything goes under runs/post/, with about 12 GB for each 3B run. Run it again to go on where it stopped.
set -eu
cd "$(dirname "$0")/.."
out=runs/post/${1:-}
qwen=Qwen/Qwen2.5-3B-Instruct

# After Ctrl-C, a run needs time to finish its step and save. Without the --, torchrun would take --r for its own flag.
on_every_gpu() {
    ./run -m torch.distributed.run --nproc_per_node "${GPUS:-8}" --shutdown-timeout 900 -- "$@"
}

# warm_start NAME MODEL WHEN_TO_STOP TASK_FLAGS...  teaches the model the task, but not so well that it never fails.
# Read what race.py then prints. If p is near 1, or no item is undecided, there is no race to run: make the start again
# with a lower --lr, or with flawed demonstrations (see docs/tasks.md).
warm_start() {
    start=runs/post/$1 model=$2 stop=$3
    shift 3
    if [ ! -f "$start/config.json" ]; then
        on_every_gpu sft.py --model "$model" "$@" $stop --out "$start"
        ./run race.py measure --model "$start" "$@"
    fi
}

train() {  # train NAME FLAGS...
    run=$out/$1
    shift
    if grep -qs '"finished": true' "$run/config.json"; then
        return
    elif [ -f "$run/state.pt" ]; then
        on_every_gpu grpo.py --resume "$run"
    else
        on_every_gpu grpo.py --prompts 64 "$@" --out "$run"
    fi
    rm "$run/state.pt"  # Only --resume needs it, and it is three times the size of the model.
}

datalog() {  # datalog DEPTH REWARD RATIO STEPS SEEDS...
    depth=$1 reward=$2 ratio=$3 steps=$4
    shift 4
    warm_start "depth$depth" $qwen "--until-right 0.9 --until-p 0.6" --depth "$depth"
    for seed in "$@"; do
        train "depth$depth-$reward-$ratio-$seed" --model "$start" --depth "$depth" \
            --reward "$reward" --ratio "$ratio" --steps "$steps" --seed "$seed"
    done
}

case ${1:-} in
figure1)  # the threshold, and the forecast of the race
    for depth in 2 3; do
        for ratio in 0.5 0.8 0.93 1.07 1.25 2; do
            datalog $depth checker $ratio 100 1 2
            datalog $depth lottery $ratio 100 1
        done
        ./run race.py fit "$out/depth$depth"-*/ --save "$out/race$depth.json"
        ./run race.py forecast --constants "$out/race$depth.json" --ratio 0.8 0.88 0.92 0.95 0.98 1.07
    done ;;
figure2)  # the race, against the lottery
    for reward in checker lottery; do
        datalog 2 $reward 0.95 160 1 2 3 4
        datalog 3 $reward 0.92 160 1 2 3
    done ;;
figure3)  # both sides of the inequality, step by step
    datalog 2 checker 1.07 100 1
    ./run race.py trace "$out"/*/ --plot "$out/trace.png" ;;
figure4)  # generous, then cut to the r that gives the untrained model pr/b = 0.92
    datalog 3 checker 0.92 160 1 2 3
    r=$(./run -c "import json; print(json.load(open('$run/config.json'))['r'])")
    train generous --model "$start" --depth 3 --b 0 --r 1 --steps 200
    for seed in 1 2 3; do
        train cut-$seed --model "$out/generous/model" --depth 3 --r "$r" --steps 160 --seed $seed
    done ;;
probe)  # whether collapsed models still know
    datalog 2 checker 0.8 100 1 2
    datalog 2 lottery 0.8 100 1
    ./run probe.py "$out"/*/ --plot "$out/probe.png" ;;
code)  # the threshold and the ceiling, on MBPP
    for coder in Qwen/Qwen2.5-Coder-3B-Instruct microsoft/Phi-3.5-mini-instruct; do
        # The post's coders get only 74 to 80% of correct programs right, so --until-right might never be met.
        warm_start "${coder#*/}" $coder "--steps 300 --flawed-steps 0" --task code
        for ratio in 0.95 1.25 2 3; do  # On an 80 GB card, Phi-3.5 needs a small micro-batch.
            train "${coder#*/}-$ratio" --task code --model "$start" --ratio $ratio --micro-batch 2
        done
    done ;;
abstention)  # GSM8K, at half and at four times the post's threshold of 2.34
    ./run race.py measure --task abstain --model Qwen/Qwen2.5-1.5B-Instruct
    for penalty in 1.17 9.36; do
        train penalty-$penalty --task abstain --model Qwen/Qwen2.5-1.5B-Instruct --penalty $penalty
    done ;;
*)
    echo "error: name figure1, figure2, figure3, figure4, probe, code or abstention" >&2
    exit 1 ;;
esac
./run compare.py "$out"/*/ --out "$out/compare.png"
