name: softhca
description: Give the later steps of a job a software RDMA adapter

inputs:
  options:
    description: Options of "softhca run", such as --devices 2
    default: ''
  enable:
    description: If true, turn the adapter on for every process of the runner, also under sudo
    default: 'false'
  tarball:
    description: The path of a release's tarball, to unpack in place of building the sources
    default: ''

runs:
  using: composite
  steps:
    - name: Install softhca
      shell: bash
      env:
        TARBALL: ${{ inputs.tarball }}
      run: |
        if [[ $TARBALL ]]; then
            mkdir -p "$RUNNER_TEMP/softhca"
            tar -xf "$TARBALL" --strip-components=1 -C "$RUNNER_TEMP/softhca"
        else
            make -C "$GITHUB_ACTION_PATH" install PREFIX="$RUNNER_TEMP/softhca" \
                BUILD="$RUNNER_TEMP/softhca-build"
        fi

    - name: Turn the adapter on
      shell: bash
      env:
        OPTIONS: ${{ inputs.options }}
        ENABLE: ${{ inputs.enable }}
      run: |
        prefix=$RUNNER_TEMP/softhca
        case ${ENABLE,,} in
        true)
            # Only root may be able to change the library, and a runner's /opt is open to all.
            sudo=()
            ((EUID == 0)) || sudo=(sudo)
            "${sudo[@]}" cp -RT "$prefix" /usr/lib/softhca-action
            prefix=/usr/lib/softhca-action
            "${sudo[@]}" chmod -R u=rwX,go=rX "$prefix"
            xargs "${sudo[@]}" "$prefix/bin/softhca" enable <<<"$OPTIONS"
            ;;
        false)
            exports=$(xargs "$prefix/bin/softhca" env <<<"$OPTIONS")
            eval "$exports"
            grep -Po '^export \K\w+' <<<"$exports" | while read -r name; do
                printf '%s=%s\n' "$name" "${!name}" >>"$GITHUB_ENV"
            done
            ;;
        *)
            echo "::error::softhca: enable is '$ENABLE': expected true or false"
            exit 1
            ;;
        esac
        echo "$prefix/bin" >>"$GITHUB_PATH"
        "$prefix/bin/softhca" doctor
