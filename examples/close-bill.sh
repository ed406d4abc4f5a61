#!/bin/sh
# Writes a closing record for one deleted workspace. Run it as:
#   vwgate run root:billing -- examples/close-bill.sh
# It may run twice for a workspace, so it replaces a file rather than appending to one.
set -eu

since=$(kubectl get logicalcluster cluster -o 'jsonpath={.metadata.creationTimestamp}')
mkdir -p bills
printf '%s was open from %s\n' "$VWGATE_PATH" "$since" > "bills/$VWGATE_CLUSTER"
