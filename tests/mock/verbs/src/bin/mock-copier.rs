//! Performs a mock NIC's GPU copies, when a host file names this program as its `gpu_copier`.

fn main() -> std::io::Result<()> {
    mock_verbs::run_copy_process()
}
