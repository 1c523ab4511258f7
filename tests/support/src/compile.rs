//! Compiles small shared libraries that mock third-party ones.

use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

/// Builds `source` into `library_path`, whose file name is also its SONAME.
pub fn compile_c_library(library_path: &Path, source: &str, linker_arguments: &[&str]) {
    std::fs::create_dir_all(library_path.parent().unwrap()).unwrap();
    let soname = format!("-Wl,-soname,{}", library_path.file_name().unwrap().display());
    let mut command = Command::new("cc");
    command.args(["-shared", "-fPIC", &soname, "-o"]).arg(library_path);
    command.args(["-xc", "-", "-xnone", "-Wl,--no-as-needed"]).args(linker_arguments);
    let mut compiler = command.stdin(Stdio::piped()).spawn().expect("a C compiler");
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    assert!(compiler.wait().unwrap().success(), "{} did not build", library_path.display());
}

/// Builds a mock `libnccl.so.2` that contains its version and the names of two settings.
pub fn compile_mock_nccl(library_path: &Path, [major, minor, patch]: [u32; 3]) {
    let source_code = format!(
        r#"const char *text[] = {{ "NCCL version {major}.{minor}.{patch}+cuda12.4", "NCCL_CROSS_NIC", "NCCL_DEBUG" }};
        int ncclGetVersion(int *version) {{ *version = {major}{minor:02}{patch:02}; return 0; }}"#
    );
    compile_c_library(library_path, &source_code, &[]);
}
