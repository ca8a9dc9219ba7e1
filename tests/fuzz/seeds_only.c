/* Without libFuzzer, a target plays its seeds, which makes it a test of what they expect. */
int LLVMFuzzerInitialize(const int *argc, char ***argv);

int main(int argc, char **argv)
{
    return LLVMFuzzerInitialize(&argc, &argv);
}
