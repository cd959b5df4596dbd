"""The paths under which earlier releases' pickles name classes and functions that have since moved."""

import sys
from types import ModuleType

from gpuopt.models import hf
from gpuopt.models.audit import advice, measure, report
from gpuopt.models.convert import encoders, fused, layers, loss, patching, recompute, reuse
from gpuopt.models.io import export, load, save
from gpuopt.quant.head.function import linear_cross_entropy

_MOVED = {
    "models.around_frozen._warn_of_save_pretrained": hf._warn_of_save_pretrained,
    "models.audit_advice.Advice": advice.Advice,
    "models.audit_measure.ProductAudit": measure.ProductAudit,
    "models.audit_report.AuditReport": report.AuditReport,
    "models.changes._restore": patching._restore,
    "models.changes.revert": patching.revert,
    "models.checkpoints._disable": hf.disable_checkpointing,
    "models.convert._remove_hook": encoders._remove_hook,
    "models.convert._stay_on_slow_path": encoders._stay_on_slow_path,
    "models.convert._use_nested_tensor": encoders._use_nested_tensor,
    "models.export.export": export.export,
    "models.leaves.BitConv1DGraft": layers.BitConv1DPatch,
    "models.leaves.Conv1DGraft": layers.Conv1DPatch,
    "models.leaves.GELUGraft": layers.GELUPatch,
    "models.leaves.NormGraft": layers.NormPatch,
    "models.leaves.NormRule": layers.NormRule,
    "models.load.load": load.load,
    "models.loss._FusedLoss": loss.FusedLossPatch,
    "models.parents.BlockGraft": fused.DataflowPatch,
    "models.parents.CheckpointGraft": recompute.CheckpointPatch,
    "models.parents.ReaderGraft": fused.DataflowPatch,
    "models.parents.SequentialGraft": fused.SequentialPatch,
    "models.reuse.reuse_weights": reuse.reuse_weights,
    "models.save.save": save.save,
    "nn.graft._blank": patching._blank,
    "ops.cross_entropy.function.linear_cross_entropy": linear_cross_entropy,
}

# Importing a path imports gpuopt first, and then finds the path here.
for _path, _value in _MOVED.items():
    _module, _, _name = f"gpuopt.{_path}".rpartition(".")
    setattr(sys.modules.setdefault(_module, ModuleType(_module)), _name, _value)
