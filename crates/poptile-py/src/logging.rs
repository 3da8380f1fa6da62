//! Events from `tracing` go to a Python function.

use std::fmt::Debug;
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use tracing::field::Field;
use tracing::subscriber::Interest;
use tracing::{Event, Level, Metadata, Subscriber, span};

static SINK: Mutex<Option<Arc<Py<PyAny>>>> = Mutex::new(None);

/// In PopTorch's numbers, from 0 for tracing to 6 for nothing.
static LEVEL: AtomicU8 = AtomicU8::new(6);

#[pyfunction]
pub fn set_log_sink(sink: Py<PyAny>, level: u8) {
    // The old sink is dropped after the lock is released, since that may run Python code.
    let _old = SINK.lock().map(|mut current| current.replace(Arc::new(sink)));
    LEVEL.store(level, Ordering::Relaxed);
    // This fails from the second time on, when ours is in place already.
    let _ = tracing::subscriber::set_global_default(Forwarder);
}

fn number(level: &Level) -> u8 {
    match *level {
        Level::TRACE => 0,
        Level::DEBUG => 1,
        Level::INFO => 2,
        Level::WARN => 3,
        Level::ERROR => 4,
    }
}

/// It takes events and no spans.
struct Forwarder;

impl Subscriber for Forwarder {
    fn register_callsite(&self, metadata: &'static Metadata) -> Interest {
        // The level may change at any time, so no answer about an event may be cached.
        if metadata.is_event() { Interest::sometimes() } else { Interest::never() }
    }

    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.is_event() && number(metadata.level()) >= LEVEL.load(Ordering::Relaxed)
    }

    fn event(&self, event: &Event) {
        let Some(sink) = SINK.lock().ok().and_then(|sink| sink.clone()) else { return };
        let mut line = String::new();
        event.record(&mut |_: &Field, value: &dyn Debug| line += &format!("{value:?}"));
        let metadata = event.metadata();
        Python::attach(|py| {
            if let Err(error) = sink.call1(py, (metadata.target(), number(metadata.level()), line))
            {
                error.write_unraisable(py, None);
            }
        });
    }

    fn new_span(&self, _: &span::Attributes) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record) {}

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}

    fn enter(&self, _: &span::Id) {}

    fn exit(&self, _: &span::Id) {}
}
