#!/bin/sh
# Runs a pod's command with the environment of a member of an nvlctl job.
# The agent copies this into the folder that pods mount.

# A container's first process ignores a signal for which it has no handler.
trap 'exit 143' TERM
run="${0%/*}/${NVL_RUN:?must be set from the annotation nvlctl/run of the pod}"
if [ ! -e "$run/environment" ]; then
  echo "nvlctl: waiting for the agent of this node to write $run/environment" >&2
  until [ -e "$run/environment" ]; do sleep 0.1; done
fi
. "$run/environment"
export NVL_MEMBERSHIP="$run/membership.json" NVL_REPORT="$run/report"

# A command that saves its work on SIGTERM may exit with 0, which a Job would take for complete.
exec 3<&0
"$@" <&3 3<&- &
trap 'trap "" TERM; kill $!; wait; exit 143' TERM
wait $!
