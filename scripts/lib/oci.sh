# shellcheck shell=bash
# Writes OCI image layouts, for images and for charts. LAYOUT names the folder that is being written.

OCI=application/vnd.oci.image

digest() { sha256sum "$1" | cut -d ' ' -f 1; }

# Usage: store MEDIA_TYPE <CONTENT
# Adds a blob, and prints the members of its descriptor.
store() {
  local blobs=$LAYOUT/blobs/sha256 sum
  mkdir -p "$blobs"
  cat >"$blobs/new"
  sum=$(digest "$blobs/new")
  mv "$blobs/new" "$blobs/$sum"
  printf '"mediaType":"%s","digest":"sha256:%s","size":%s' "$1" "$sum" "$(stat -c %s "$blobs/$sum")"
}

# Prints the SHA-256 sum in what `store` printed.
sum_in() { [[ $1 =~ sha256:([0-9a-f]+) ]] && echo "${BASH_REMATCH[1]}"; }

# Usage: store_manifest CONFIG LAYER ANNOTATIONS
store_manifest() {
  store $OCI.manifest.v1+json \
    <<<"{\"schemaVersion\":2,\"mediaType\":\"$OCI.manifest.v1+json\",\"config\":{$1},\"layers\":[{$2}],\"annotations\":{$3}}"
}

# Usage: finish_layout DESCRIPTOR NAME:TAG
finish_layout() {
  echo '{"imageLayoutVersion":"1.0.0"}' >"$LAYOUT/oci-layout"
  cat >"$LAYOUT/index.json" <<JSON
{"schemaVersion":2,"manifests":[{$1,
 "annotations":{"io.containerd.image.name":"$2","org.opencontainers.image.ref.name":"${2##*:}"}}]}
JSON
}

# Usage: annotations TITLE [SOURCE]
# GitHub shows a package with the repository that SOURCE names.
annotations() {
  local key=org.opencontainers.image
  printf '"%s.title":"%s","%s.version":"%s","%s.licenses":"Apache-2.0"' $key "$1" $key "$VERSION" $key
  [[ -z ${2:-} ]] || printf ',"%s.source":"%s"' $key "$2"
}
