//! What the reader and the importer make of files, good and bad.

mod damage;
mod external;
mod files;
mod importing;
mod recurrent;
