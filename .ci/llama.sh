# Sourced by .ci/run, from the repository's root. Installs llama.cpp and a small model once, and exports the two
# variables without which tests/llm/test_llama_server.py skips. It needs micromamba and python3.

kopt_install_llama() {
    local cache="$1" model="$2"
    mkdir -p "$cache" || return
    if [ ! -f "$cache/llama/complete" ]; then
        micromamba create --yes --quiet --prefix "$cache/llama" --channel conda-forge 'llama.cpp=*=cpu*' || return
        touch "$cache/llama/complete"
    fi
    if [ ! -f "$model" ]; then
        python3 -m venv "$cache/convert" || return
        "$cache/convert/bin/pip" install --quiet gguf huggingface_hub ml_dtypes safetensors || return
        "$cache/convert/bin/python" tests/llm/convert_model.py HuggingFaceTB/SmolLM2-135M-Instruct "$model" || return
        rm -rf "$cache/convert"
    fi
}

kopt_cache="${XDG_CACHE_HOME:-$HOME/.cache}/kopt-ci"
kopt_install_llama "$kopt_cache" "$kopt_cache/smollm2-135m.gguf" &&
    export KOPT_TEST_LLAMA_SERVER="$kopt_cache/llama/bin/llama-server" \
        KOPT_TEST_LLAMA_MODEL="$kopt_cache/smollm2-135m.gguf"
