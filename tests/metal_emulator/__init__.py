"""Runs the source of mx.fast.metal_kernel on a Linux CPU, with every access checked."""

from .emulator import CompileError, KernelFault, metal_kernel

__all__ = ["CompileError", "KernelFault", "metal_kernel"]
