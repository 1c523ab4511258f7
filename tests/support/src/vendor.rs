//! Builds the vendors' plugins of `tests/support/vendor`, which tests wrap.

use std::fs;
use std::path::Path;

use crate::{compile_c_library, get_artifact_path};

const VERSION_HEADER: &str =
    concat!(include_str!("../../../include/nccl_net.h"), include_str!("../vendor/version.h"));

fn compile_vendor_plugin(
    library_path: &Path,
    source: &str,
    abi_version: u32,
    compiler_arguments: &[&str],
) {
    let source = format!("#define VERSION {abi_version}\n{VERSION_HEADER}{source}")
        .replace("#include <nccl_net.h>", "")
        .replace("#include \"version.h\"", "");
    compile_c_library(library_path, &source, &[compiler_arguments, &["-ldl"]].concat());
}

/// Builds a plugin that moves no data, with the net table of `abi_version` and no other.
pub fn compile_stub_plugin(library_path: &Path, abi_version: u32, compiler_arguments: &[&str]) {
    compile_vendor_plugin(
        library_path,
        include_str!("../vendor/stub.c"),
        abi_version,
        compiler_arguments,
    );
}

/// Builds a plugin that moves data, with the net table of `abi_version` and no other.
pub fn compile_relay_plugin(library_path: &Path, abi_version: u32) {
    // A copy, because the loader would take a link for the library that is already loaded.
    let transport_path = library_path.with_file_name("relay-transport.so");
    fs::copy(get_artifact_path("librustnet.so"), &transport_path).unwrap();
    let definition = format!("-DTRANSPORT_PATH={transport_path:?}");
    compile_vendor_plugin(
        library_path,
        include_str!("../vendor/relay.c"),
        abi_version,
        &[&definition],
    );
}
