#!/bin/bash
# Three nodes of an InfiniBand fabric keep a log. One is cut off, and catches up once it is healed.
# It needs softhca on the PATH, a C compiler and librdmacm's headers, and no privilege.
set -eu

scratch=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null; wait; rm -rf "$scratch"' EXIT
cc "$(dirname "$0")/replicas.c" -o "$scratch/replicas" -lrdmacm -libverbs

export SOFTHCA_FABRIC=$scratch/fabric SOFTHCA_LINK_LAYER=${SOFTHCA_LINK_LAYER:-infiniband}

for node in beta gamma; do
    mkfifo "$scratch/$node"
    softhca run --node $node "$scratch/replicas" >"$scratch/$node" &
    read -r _ <"$scratch/$node" # it listens
done
coproc primary { exec softhca run --node alpha "$scratch/replicas" beta gamma; }

tell() {
    echo "$1" >&"${primary[1]}"
    read -r answer <&"${primary[0]}"
    echo "$answer"
}

tell "first record"
softhca fault partition=gamma
tell "second record"
tell "third record"
softhca fault clear,node=gamma
tell reconnect
tell verify
[ "$answer" = "verify: beta ok gamma ok" ]
