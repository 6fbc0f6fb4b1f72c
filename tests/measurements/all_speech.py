"""Undefended training on all of the training speech, and the recipes' share of its gain.

python -m tests.measurements.all_speech RECOMMENDATION_FOLDER
"""

import sys

import fedasr
from experiments.studies.recommend.search import Search
from experiments.studies.recommend.study import prepare_study
from fedasr.hardware.machine import keep_freed_memory
from fedasr.options.studies import RecommendConfig
from server.engines.local import LocalEngine
from server.federation.runtime import runtime_for


def main(folder):
    result = fedasr.Result.load(folder)
    study = prepare_study(config := RecommendConfig(**result.config))
    utterances = sum(map(len, study.split.training))
    whole = RecommendConfig(**result.config | {"simulated_updates": utterances})
    with runtime_for(config, LocalEngine(config)) as runtime:
        # The search for the rate is in the store.
        plain = Search(config, study.split, runtime).undefended()
        search = Search(whole, study.split, runtime)
        wer = search.errors(plain, search.size.clients, study.split.test).rate
    print(f"Undefended, on {utterances} utterances: WER {wer:.1%}")
    for recipe in filter(None, (result.recommended, result.recommended_untrusted)):
        print(f"{recipe.mod_spec}: {recipe.gain / (result.wer_untrained - wer):.0%} of that gain")


if __name__ == "__main__":
    keep_freed_memory()
    main(*sys.argv[1:])
