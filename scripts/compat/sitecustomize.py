"""Run adactflow on the older stack of a CUDA image. `scripts/gpu` puts this on PYTHONPATH.

Python imports it at start-up, so subprocesses such as ranks and test workers get it too.
"""

import inspect
import os
import site

import torch
import triton
from packaging.version import Version

# Processes the .pth file of the editable installation, which PYTHONPATH alone would not.
site.addsitedir(os.environ["ADACTFLOW_SITE_DIRECTORY"])

if hasattr(torch.compiler, "_is_exporting_flag"):
    # In such a torch, Dynamo evaluates `is_exporting()` as True under torch.compile too, which
    # would send every compiled call to the reference implementation.
    from torch._dynamo.variables import torch as dynamo_rules

    constants = dynamo_rules.tracing_state_functions
    dynamo_rules.tracing_state_functions = lambda: {
        **constants(),
        torch.compiler.is_exporting: torch.compiler._is_exporting_flag,
    }

    # Its `Module.compile` also skips a `forward` of torch.nn's own, such as Sequential's.
    def compile_whole_module(module, *arguments, **options):
        call = torch._dynamo.external_utils.wrap_inline(module._call_impl)
        module._compiled_call_impl = torch.compile(call, *arguments, **options)

    torch.nn.Module.compile = compile_whole_module

if "recompile_limit" not in inspect.signature(torch.compile).parameters:
    # `compile_elementwise` sets options that this torch lacks. None of them changes a result.
    from torch._inductor import config as inductor_config

    torch_compile, inductor_compile = torch.compile, torch._inductor.compile

    def compile_with_global_limit(*arguments, recompile_limit=0, isolate_recompiles=0, **options):
        return torch_compile(*arguments, **options)

    def compile_with_known_options(graph, inputs, options=None):
        known_names = inductor_config.get_config_copy()
        options = {name: value for name, value in (options or {}).items() if name in known_names}
        return inductor_compile(graph, inputs, options)

    torch.compile, torch._inductor.compile = compile_with_global_limit, compile_with_known_options

if Version(triton.__version__) < Version("3.8") and triton.knobs.runtime.interpret:
    # This interpreter calls `int` on arrays of shape (1,), which NumPy 2.4 rejects.
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_and_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor_and_index
