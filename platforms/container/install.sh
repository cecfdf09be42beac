#!/bin/sh
# Installs the checkout at /src into /opt/bids_wrapi, for both the Dockerfile and singularity.def.
set -eu
prefix=/opt/bids_wrapi

python3 -m venv $prefix
$prefix/bin/pip install -q --no-cache-dir -c /src/requirements.lock "/src[dask]"
$prefix/bin/pip uninstall -q -y pip setuptools
find $prefix/lib -type d -name tests -prune -exec rm -r {} +

mkdir $prefix/bids_wrapi-caches
$prefix/bin/python /src/platforms/container/precompile.py
chmod -R a+rX $prefix
