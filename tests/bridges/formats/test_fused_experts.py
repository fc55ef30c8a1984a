"""transformers saves a Mixtral's experts apart, although its optimizer has them fused."""

import numpy as np
import pytest

import bridges
import jaxoptim
from tests.originals.tiny_llama import SAVED, trainer


@pytest.mark.slow
def test_the_folder_loads_once_it_has_the_weights_as_in_memory(tmp_path):
    import transformers

    sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 3}
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes))
    (done := trainer(model, tmp_path, max_steps=SAVED)).train()
    with pytest.raises(jaxoptim.MigrationError):
        bridges.load(folder := tmp_path / f"checkpoint-{SAVED}")

    again = transformers.AutoModelForCausalLM.from_pretrained(folder)
    again.save_pretrained(folder, save_original_format=False)
    slots = jaxoptim.slots_by_name((run := bridges.load(folder)).opt_state)
    for name, param in model.named_parameters():
        np.testing.assert_array_equal(run.params[name], param.detach())
        np.testing.assert_array_equal(
            slots[name]["exp_avg"], done.optimizer.state[param]["exp_avg"]
        )
