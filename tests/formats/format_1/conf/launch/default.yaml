# A rank for every visible GPU, or one on the CPU.
{}
