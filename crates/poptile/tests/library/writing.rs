//! Writing over links, files with permissions of their own, and open descriptors.

use std::fs::{self, File, Permissions};
use std::io::Read;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use poptile::{Result, write_whole};

#[test]
fn a_link_stays_and_its_file_is_written() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let [outer, inner, file] = ["outer", "inner", "file"].map(|name| folder.path().join(name));
    symlink("inner", &outer).unwrap();
    symlink(&file, &inner).unwrap();
    for text in ["where there was no file", "over that one"] {
        write_whole(&outer, &[text.as_bytes()])?;
        assert!(outer.is_symlink() && inner.is_symlink());
        assert_eq!(fs::read_to_string(&file).unwrap(), text);
    }
    fs::remove_file(&file).unwrap();
    symlink(&outer, &file).unwrap();
    assert!(write_whole(&outer, &[b"round and round"]).is_err());
    assert_eq!(folder.path().read_dir().unwrap().count(), 3);
    Ok(())
}

#[test]
fn a_file_keeps_its_permissions_and_its_readers_the_old_bytes() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("private");
    fs::write(&path, "old").unwrap();
    fs::set_permissions(&path, Permissions::from_mode(0o640)).unwrap();
    let (mut reader, mut seen) = (File::open(&path).unwrap(), String::new());
    write_whole(&path, &[b"n", b"ew"])?;
    reader.read_to_string(&mut seen).unwrap();
    assert_eq!((&*seen, &*fs::read_to_string(&path).unwrap()), ("old", "new"));
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o640);

    // The superuser may write any file.
    fs::set_permissions(&path, Permissions::from_mode(0o440)).unwrap();
    let may_write = File::options().write(true).open(&path).is_ok();
    assert_eq!(write_whole(&path, &[b"newer"]).is_ok(), may_write);
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
    Ok(())
}

#[test]
fn an_open_descriptor_is_written_where_it_is() -> Result<()> {
    let (mut file, mut seen) = (tempfile::tempfile().unwrap(), String::new());
    write_whole(Path::new(&format!("/dev/fd/{}", file.as_raw_fd())), &[b"text"])?;
    std::io::Seek::rewind(&mut file).and_then(|()| file.read_to_string(&mut seen)).unwrap();
    assert_eq!(seen, "text");
    Ok(())
}
