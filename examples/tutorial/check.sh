#!/bin/sh
# Tests the program in this directory. Any failed step fails the script.
set -eu
fabric=$(mktemp -d)
trap 'rm -rf "$fabric"' EXIT
eval "$(softhca env --fabric "$fabric")"

echo "It has no latent bugs:"
timeout 60 softhca run --strict-exit 9 ./messages 100

echo "It survives packet loss:"
timeout 60 softhca run --fault drop=0.02 --seed 7 ./messages 100

echo "It notices a dead link:"
status=0
timeout 60 softhca run --fault drop,op=send,nth=5,every=1 --log quiet ./messages 100 || status=$?
test "$status" -eq 1

echo "All checks passed."
