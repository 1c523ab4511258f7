//! The startup log and `doctor` agree on whether `libnccl-net.so` is a vendor's plugin.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use rustnet_host::log;
use rustnet_test::{Env, TestCase, compile_c_library, get_artifact_path};

use crate::run_doctor;

pub fn list_cases() -> Vec<TestCase> {
    let create_case = |name: &str, is_overridden: bool, create_library: fn(&Path)| {
        TestCase::new(format!("default_plugin::{name}")).with_host(Env::default(), move |host| {
            // The host's library directory is first in LD_LIBRARY_PATH.
            create_library(&host.scratch_dir().join("host0/libnccl-net.so"));
            host.open_plugin(None).init().unwrap();
            assert_eq!(log::find_records("shadows").len(), usize::from(is_overridden));
            let status = if is_overridden { "warn" } else { "ok" };
            run_doctor(host, "libraries").assert_finding("vendor plugin", status, "shadow");
        })
    };
    vec![
        create_case("symlink_is_not_shadowed", false, |path| {
            symlink(get_artifact_path("librustnet.so"), path).unwrap()
        }),
        create_case("copy_is_not_shadowed", false, |path| {
            _ = fs::copy(get_artifact_path("librustnet.so"), path).unwrap()
        }),
        create_case("alias_library_is_not_shadowed", false, |path| {
            compile_c_library(path, "", &[get_artifact_path("librustnet.so").to_str().unwrap()]);
        }),
        create_case("vendor_plugin_is_shadowed", true, |path| {
            compile_c_library(path, "int ncclNetPlugin_v9 = 1;", &[])
        }),
        create_case("wrapper_with_its_own_table_is_shadowed", true, |path| {
            compile_c_library(
                path,
                "int ncclNetPlugin_v9 = 1;",
                &[get_artifact_path("librustnet.so").to_str().unwrap()],
            );
        }),
    ]
}
