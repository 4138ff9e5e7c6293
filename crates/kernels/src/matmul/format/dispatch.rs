//! Chooses the format of an encoding.

/// Evaluates `$body` with `$name` as the [`Format`](super::Format) of an encoding.
macro_rules! with_format {
    ($encoding:expr, $name:ident => $body:expr) => {
        with_format!($encoding, $name => $body;
            Q4: format::Narrow<0, false>,
            Q5: format::Narrow<1, false>,
            Q4Halves: format::Narrow<0, true>,
            Q6Halves: format::Narrow<2, true>,
            Q8: format::Q8,
            F16: format::Floats<half::f16>,
            Bf16: format::Floats<half::bf16>,
            F32: format::Floats<f32>
        )
    };
    ($encoding:expr, $name:ident => $body:expr; $($variant:ident: $format:ty),*) => {
        match $encoding {
            $(aloft_types::arithmetic::Encoding::$variant => {
                type $name = $format;
                $body
            })*
        }
    };
}
pub(crate) use with_format;
