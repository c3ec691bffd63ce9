#!/bin/sh
# Builds the image `ddw`, and restores a phantom in it on two ranks, as a user with no privileges.
# ENGINE is docker, podman or buildah. BASE replaces the base image. BUILD_FLAGS go to the build.
set -eu

for candidate in docker podman buildah; do
    if [ -z "${ENGINE:-}" ] && "$candidate" info >/dev/null 2>&1; then ENGINE=$candidate; fi
done
: "${ENGINE:?found no working docker, podman or buildah}"

# shellcheck disable=SC2086
"$ENGINE" build ${BUILD_FLAGS:-} ${BASE:+--build-arg "BASE=$BASE"} -f docker/Dockerfile -t ddw .

job='cd /tmp && ddw simulate phantom --shape 48,96,96 &&
    ddw run phantom/even.mrc phantom/odd.mrc --project-dir project --num-processes 2 --num-epochs 2 &&
    ls project/refined_tomograms/*_refined.mrc project/report.html'
if [ "$ENGINE" = buildah ]; then
    container=$(buildah from --pull-never ddw)
    trap 'buildah rm "$container" >/dev/null' EXIT
    buildah run --user 4321:4321 "$container" sh -c "$job"
else
    "$ENGINE" run --rm --user 4321:4321 --entrypoint sh ddw -c "$job"
fi
