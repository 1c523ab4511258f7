//! Profiles in the formats that editors and spreadsheets save, and invalid profiles.

use rustnet::tuner::profile::Profile;
use rustnet_bindings::nccl::ncclInvalidUsage;
use rustnet_test::{Env, Output, TestCase};

use crate::mock_nccl::*;
use crate::reg_buff::load_mock_nccl;

pub const BASIC_PROFILE: &str =
    "allreduce,0,4096,tree,simple,2,2,16\nallgather,0,-1,ring,ll128,-1,-1,-1,1\n";
/// Users store digests, so this must never change.
pub const BASIC_PROFILE_DIGEST: &str = "eed872d386e3be04";
/// Profiles and the digests that commit 7734be8 gave them.
const STORED_DIGESTS: [(&str, &str); 4] = [
    ("allreduce,0,-1,-1,-1,-1,-1,-1,-1,-1,262144", "5782c74dee19a06f"),
    ("allgather,0,-1,ring,simple,4,2,16,,,131072\n-1,8,99,nvls,-1,500,1,8,2", "ab07d222e8d26d18"),
    (
        "broadcast,0,9,ring,ll,1,-1,-1,-1,1\nreduce,0,9,ring,ll,1,-1,-1,-1,0\n-1,0,9,tree,ll,0,1,2",
        "ab52738bd8039d53",
    ),
    ("reduce,0,9,ring,ll,1,-1,-1,-1,1", "cbf29ce484222325"),
];

pub fn expect_stderr(
    expected_text: impl Into<String>,
) -> impl Fn(&[Output]) + Send + Sync + 'static {
    let expected_text = expected_text.into();
    move |outputs| {
        assert!(
            outputs[0].stderr.contains(&expected_text),
            "no {expected_text:?} in {}",
            outputs[0].stderr
        )
    }
}

pub fn list_cases() -> Vec<TestCase> {
    let header = "collective_type,min_bytes,max_bytes,algorithm,protocol,channels,nNodes,nRanks";
    let tab_separated_text = format!("\u{feff}{}", BASIC_PROFILE.replace(',', "\t"));
    let encodings: [(_, Vec<u8>); 12] = [
        ("nccl_version", format!("# nccl_version: 2.28.9\n{BASIC_PROFILE}").into()),
        ("plain_rows", BASIC_PROFILE.into()),
        ("bom_and_crlf", format!("\u{feff}{}", BASIC_PROFILE.replace('\n', "\r\n")).into()),
        ("carriage_returns", BASIC_PROFILE.replace('\n', "\r").into()),
        ("whitespace", BASIC_PROFILE.replace(',', " ,\t").replace('\n', " \n\n  \n").into()),
        ("upper_case", BASIC_PROFILE.to_uppercase().replace("ALLR", "All_R").into()),
        ("semicolons", format!("{header}\n{BASIC_PROFILE},,,\n").replace(',', ";").into()),
        ("quotes", BASIC_PROFILE.replace("tree", "\"tree\"").replace(",0,", ", \"0\",").into()),
        (
            "comments",
            format!(" # a \"b; c\n\"# d, e\",,\n{}", BASIC_PROFILE.replace('\n', " # f; g\n"))
                .into(),
        ),
        ("floats", BASIC_PROFILE.replace("4096", "4096.0").replace("-1,1", "-1.0,1.0").into()),
        ("trailing_fields", BASIC_PROFILE.replace("16\n", "16,-1,,\n").into()),
        ("utf16", tab_separated_text.encode_utf16().flat_map(u16::to_le_bytes).collect()),
    ];
    let mut cases = Vec::from_iter(encodings.map(|(name, content)| {
        let case = TestCase::new(format!("profile_with_{name}_is_read")).with_host(
            make_profile_env(),
            move |_| {
                write_profile(&content);
                assert_eq!(Tuner::init_default(5).get_coll_info(ALL_REDUCE, 8), (TREE, SIMPLE, 2));
            },
        );
        case.check_output(|outputs| {
            expect_stderr(format!("2 rows, digest {BASIC_PROFILE_DIGEST}"))(outputs);
            assert!(!outputs[0].stderr.contains("skipping"), "{}", outputs[0].stderr);
        })
    }));
    let version_case = TestCase::new("profile_from_another_nccl_applies_with_a_warning").with_host(
        make_profile_env(),
        |host| {
            let _nccl = load_mock_nccl(host, [2, 30, 7]);
            write_profile(format!("# nccl_version: 2.28.9\n{BASIC_PROFILE}"));
            assert_eq!(Tuner::init_default(5).get_coll_info(ALL_REDUCE, 8), (TREE, SIMPLE, 2));
        },
    );
    cases.push(
        version_case
            .check_output(expect_stderr("measured on NCCL 2.28.9, and this job has 2.30.7")),
    );

    for (name, row, expected_message) in [
        (
            "unknown_algorithm",
            "allreduce,0,9,rign,ll,1,1,1",
            "algorithm is \"rign\", which is not one of tree,",
        ),
        ("unit_suffix", "allreduce,0,4K,ring,ll,1,1,1", "max_bytes is \"4K\", which is neither"),
        ("exponent", "allreduce,0,4.29E+09,ring,ll,1,1,1", "max_bytes is \"4.29E+09\""),
        ("thousands_separator", "allreduce;0;4.000;ring;ll;1;1;1", "max_bytes is \"4.000\""),
        ("empty_field", "allreduce,0,9,ring,ll,,1,1", "channels is \"\""),
        ("too_few_fields", "allreduce,0,9,ring,ll,1,1", "a row has 8 to 11 fields, not 7"),
        ("reversed_range", "allreduce,9,0,ring,ll,1,1,1", "min_bytes is more than max_bytes"),
        ("reg_buff_and_root", "broadcast,0,9,ring,ll,1,-1,-1,-1,1", "it depends on regBuff"),
    ] {
        let case = TestCase::new(format!("row_with_{name}_is_skipped")).with_host(
            make_profile_env(),
            move |_| {
                write_profile(format!("# A comment.\r\n\r\n{row}\n{BASIC_PROFILE}"));
                assert_eq!(Tuner::init_default(5).get_coll_info(ALL_REDUCE, 8), (TREE, SIMPLE, 2));
            },
        );
        cases.push(
            case.check_output(expect_stderr(format!("profile.csv, line 3: {expected_message}"))),
        );
    }

    cases.push(TestCase::new("stored_digests_are_unchanged").with_host(Env::default(), |_| {
        for (profile_text, expected_digest) in STORED_DIGESTS {
            assert_eq!(
                Profile::parse(profile_text).unwrap().compute_digest().to_string(),
                expected_digest,
                "{profile_text}"
            );
        }
    }));

    let make_path_env = |path| Env::default().set("NCCL_TUNER_CONFIG_FILE", path);
    let pin_digest = |env: Env| env.set("NCCL_RUSTNET_PROFILE_DIGEST", "0123");
    let swapped_profile =
        format!("{}\n{BASIC_PROFILE}", header.replace("nNodes,nRanks", "nRanks,nNodes"));
    for (name, env, content, expected_message) in [
        ("missing_file", make_profile_env(), None, "profile.csv: No such file"),
        ("empty_file", make_profile_env(), Some(String::new()), "the file is empty"),
        ("directory", make_path_env("{scratch}"), None, "Is a directory"),
        ("oversized_file", make_path_env("/dev/zero"), None, "larger than 1 MiB"),
        ("non_csv_file", make_profile_env(), Some("{}".into()), "no usable row (line 1: a row has"),
        (
            "swapped_columns",
            make_profile_env(),
            Some(swapped_profile),
            "line 1: column 7 of the header is \"nRanks\"",
        ),
        (
            "digest_mismatch",
            pin_digest(make_profile_env()),
            Some(BASIC_PROFILE.into()),
            "DIGEST is 0123",
        ),
        (
            "digest_without_file",
            pin_digest(Env::default()),
            None,
            "but NCCL_TUNER_CONFIG_FILE is not",
        ),
    ] {
        let case = TestCase::new(format!("{name}_fails_tuner_init")).with_host(env, move |host| {
            content.iter().for_each(write_profile);
            // The net init must succeed, or this rank alone would continue with another network.
            host.open_plugin(None).init().unwrap();
            for version in 1..=6 {
                assert_eq!(Tuner::init_tuner(version, 0, 2, 16).unwrap_err(), ncclInvalidUsage);
            }
        });
        cases.push(case.check_output(expect_stderr(expected_message)));
    }
    cases
}
