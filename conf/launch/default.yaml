# One rank per visible GPU, or a single rank on the CPU.
{}
