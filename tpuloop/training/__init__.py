"""The parts of the loop in engine.py. launch.py holds them, and has a method for each phase.

Starting:  ranks.py opens the devices, and build.py calls the build hooks, with first_weights.py.
           memory.py checks that the job fits, and packing.py that a Pack suits the model.
A step:    prepare.py and then step.py, with gradients.py, scalars.py (what it reports), skip.py
           and defaults.py.
Between:   evaluate.py, policy.py (when to save or finish), and early_exit.py (a `break`).
A save:    checkpointer.py. entries.py and attributes/ say what is saved, and structure.py what a
           resume could not build again. The files themselves are the job of ../checkpoint/.
A resume:  resume.py chooses the checkpoint, compatibility.py compares it with the job, and
           restore.py loads its tensors.
"""
