#!/usr/bin/env bash
# Runs the studies behind docs/evidence/papers.md, and writes their summaries to results/findings/.
#
#     scripts/run_findings.sh CIFAR_FOLDER [FASHION_FOLDER]
#
# The first holds train/CLASS/ and test/CLASS/ images, the second Fashion-MNIST's four idx files.
# It uses one core. Start it once for each core: the copies share the trials.
set -euo pipefail
cifar=(data.name= "data.path=$(realpath "$1")" data.train_limit=5000 data.val_limit=1000)
fashion=${2:+$(realpath "$2")}
cd "$(dirname "$0")/.."

study() {  # NAME PRESET KEY=VALUE...
    local name=$1 preset=$2 settings=()
    for setting in "${@:3}"; do settings+=(--set "$setting"); done
    .venv/bin/trimnorm sweep "claim-$preset-small" --out "runs/findings/$name" \
        --device cpu --workers 0 --threads 1 "${settings[@]}"
    .venv/bin/python scripts/collect_findings.py "runs/findings/$name"
}

resnet=(model.name=resnet18 model.width=0.125 train.lr=0.03)
flatten=(model.head=flatten train.lr=0.03)
batch4=(data.corrupt_fraction=0 data.train_limit=1000 train.batch_size=4 train.epochs=5
    train.lr=0.03)

study sigma-fashion-lenet sigma
study sigma-fashion-resnet sigma "${resnet[@]}"
study sigma-cifar-lenet sigma "${cifar[@]}"
study sigma-cifar-resnet sigma "${cifar[@]}" "${resnet[@]}"
study controls controls
study density density
study lead-float32 lead train.activation_format=none
study lead-narrow lead "train.activation_format=[float8_e4m3fn, float4_e2m1fn]" arms.noisy=
study lead-float64 lead train.precision=float64 train.activation_format=none arms.noisy=
study filter-fashion-pool filter
study filter-cifar-pool filter "${cifar[@]}"
study filter-fashion-pool-batch4 filter "${batch4[@]}"
study filter-cifar-pool-batch4 filter "${cifar[@]}" "${batch4[@]}"
study filter-fashion-flatten filter "${flatten[@]}" data.corrupt_fraction=0.01
study filter-cifar-flatten filter "${cifar[@]}" "${flatten[@]}" data.corrupt_fraction=0.01
study filter-fashion-flatten-clean filter "${flatten[@]}" data.corrupt_fraction=0
study filter-cifar-flatten-clean filter "${cifar[@]}" "${flatten[@]}" data.corrupt_fraction=0
study filter-fashion-resnet filter "${resnet[@]}" arms.filtered.variance_floor=0
study filter-cifar-resnet filter "${cifar[@]}" "${resnet[@]}" arms.filtered.threshold=2

# The main arms again, for 20 epochs. An empty value leaves an arm out.
long_sigma=(train.epochs=20 "arms.scaled.target_std=[0.0625, 2, 4, 16]" arms.shifted=)
long_lead=(train.epochs=20 train.activation_format=none arms.noisy= "train.diagnostics=[]")
long_filter=(train.epochs=20 arms.filtered.threshold=2 arms.filtered.variance_floor=0.01
    arms.clipped=)

study sigma-fashion-lenet-long sigma "${long_sigma[@]}"
study sigma-cifar-lenet-long sigma "${long_sigma[@]}" "${cifar[@]}"
study sigma-fashion-resnet-long sigma "${long_sigma[@]}" "${resnet[@]}"
study sigma-cifar-resnet-long sigma "${long_sigma[@]}" "${cifar[@]}" "${resnet[@]}"
study controls-long controls train.epochs=20 train.precision=float64 \
    arms.scaled.target_std=0.0625 arms.twin= arms.compensated=
study density-long density train.epochs=20 train.activation_format=float4_e2m1fn \
    "arms.compensated.target_std=[0.25, 2, 8]"
study lead-float32-long lead "${long_lead[@]}"
study lead-float64-long lead "${long_lead[@]}" train.precision=float64
study lead-narrow-long lead "${long_lead[@]}" \
    "train.activation_format=[float8_e4m3fn, float4_e2m1fn]"
study filter-fashion-pool-long filter "${long_filter[@]}"
study filter-cifar-pool-long filter "${long_filter[@]}" "${cifar[@]}"
study filter-fashion-resnet-long filter "${long_filter[@]}" "${resnet[@]}"
study filter-cifar-resnet-long filter "${long_filter[@]}" "${cifar[@]}" "${resnet[@]}"

# Clean data, on all of Fashion-MNIST.
[[ $fashion ]] || exit 0
full=(data.name=fashion-mnist "data.path=$fashion" data.corrupt_fraction=0
    arms.filtered.variance_floor=0 arms.clipped= arms.group=)

study filter-fashion-full filter "${full[@]}" train.epochs=5 "seeds=[$(seq -s, 21)]"
study filter-fashion-full-batch4 filter "${full[@]}" train.epochs=3 train.batch_size=4 \
    train.lr=0.03 "seeds=[$(seq -s, 14)]"
