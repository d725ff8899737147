"""Language models: Llama and GPT-2, their pretrained checkpoints, and generation."""

from gpulab.models.generation import generate, stream
from gpulab.models.gpt2 import GPT2
from gpulab.models.language_model import Cache, LanguageModel
from gpulab.models.llama import Llama, LlamaBlock
from gpulab.models.pretrained import from_pretrained
from gpulab.models.sampling import sample
from gpulab.models.tokenizer import Tokenizer
