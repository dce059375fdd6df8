use std::process::ExitCode;

use hull::shim::launcher;

fn main() -> ExitCode {
    if std::env::args_os().next().is_some_and(|name| name == launcher::NAME) {
        return launcher::run().map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    hull::cli::main()
}
