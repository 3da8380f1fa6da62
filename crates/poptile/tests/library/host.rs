//! Host calls, and injected faults.

use std::sync::{Arc, Mutex};

use poptile::{DeviceFault, Error, FaultKind, Mode, Options, SessionOptions, Stage};

use crate::{chip, model, tensor};

/// Logs a value in each round of a loop, and has the host reverse it. The log's result is unused.
const CALLS: &str = r#"aten {
    input %x: f32[3]
    %y = poptile.for_loop([%x], count=2) {
        input %h: f32[3]
        poptile.host_call([%h], function="log", results=[])
        %r, %nothing = poptile.host_call([%h], function="reverse", results=[f32[3], i64[0]]) @cpu with ["a:b"="c"]
        %next = aten.add(%r, 10)
        return %next
    }
    return %y
}"#;

#[test]
fn host_calls_happen_in_order_in_every_round() {
    let executable = model(CALLS).compile(&chip("tiles = 3").finest_split(true)).unwrap();
    assert!(executable.stage(Stage::Ir).contains(r#"@cpu with ["a:b"="c"]"#));
    for mode in [Mode::Tiles, Mode::Strict, Mode::Evaluate] {
        let seen = Arc::new(Mutex::new(Vec::new()));
        let log = seen.clone();
        let options = SessionOptions::from(mode)
            .host_function("log", move |arguments| {
                log.lock().unwrap().push(arguments[0].to_f64_vec());
                Ok(Vec::new())
            })
            .host_function("reverse", |arguments| {
                let values = arguments[0].as_slice::<f32>()?;
                Ok(vec![tensor(&[3], |i| values[2 - i]), poptile::Tensor::new::<i64>(&[0], &[])?])
            });
        let outputs = executable
            .session_with(options)
            .unwrap()
            .run(&[tensor(&[3], |i| i as f32).view()])
            .unwrap();
        assert_eq!(outputs[0].to_f64_vec(), [20.0, 21.0, 22.0]);
        assert_eq!(*seen.lock().unwrap(), [[0.0, 1.0, 2.0], [12.0, 11.0, 10.0]]);
    }
}

#[test]
fn a_host_function_that_is_missing_fails_or_gives_other_types_is_an_error() {
    let executable = model(CALLS).compile(&Options::new()).unwrap();
    let error = |options| {
        executable.session_with(options).unwrap().run(&[tensor(&[3], |_| 0.0).view()]).unwrap_err()
    };
    let logging = || SessionOptions::new().host_function("log", |_| Ok(Vec::new()));
    assert!(error(logging()).to_string().contains("the host function `reverse` is missing"));
    assert!(matches!(
        error(logging().host_function("reverse", |_| Err("no".into()))),
        Error::Host(_)
    ));
    let message = error(logging().host_function("reverse", |x| Ok(x.to_vec()))).to_string();
    assert!(
        message.contains("gave (f32[3]), but was compiled to give (f32[3], i64[0])"),
        "{message}"
    );
}

#[test]
fn a_fault_stops_the_chip_until_it_is_reset() {
    let executable =
        model("ir { input %x: f32[2] %y = Neg(%x) return %y }").compile(&Options::new()).unwrap();
    let (mut session, x) = (executable.session().unwrap(), tensor(&[2], |_| 1.0));
    assert!(
        session.inject_fault(DeviceFault::new(FaultKind::Link, executable.steps(), 0)).is_err()
    );
    let fault = DeviceFault::new(FaultKind::MemoryParity, 1, 7);
    session.inject_fault(fault).unwrap();
    for _ in 0..2 {
        assert!(matches!(session.run(&[x.view()]), Err(Error::Device(struck)) if struck == fault));
    }
    assert_eq!(executable.session().unwrap().run(&[x.view()]).unwrap()[0], tensor(&[2], |_| -1.0));
}
