//! Each model family's form of tool call.

use crate::Named;
use crate::form::{
    CallForm, CallShape, Headers, Layout, Marks, NamedCall, Pairs, ReasoningForm, ReasoningState, Values,
};

/// How the answer to a prompt will be written.
#[derive(Debug, Clone, Copy)]
pub struct OutputFormat {
    pub tool_format: ToolFormat,
    pub reasoning: ReasoningForm,
    pub reasoning_state: ReasoningState,
}

/// That of a prompt which is no chat.
impl Default for OutputFormat {
    fn default() -> Self {
        Self::new(ToolFormat::Hermes, ReasoningState::Closed)
    }
}

impl OutputFormat {
    /// With the usual form of reasoning for these calls.
    pub fn new(tool_format: ToolFormat, reasoning_state: ReasoningState) -> Self {
        let reasoning = if tool_format == ToolFormat::Harmony { ReasoningForm::HARMONY } else { ReasoningForm::THINK };
        Self { tool_format, reasoning, reasoning_state }
    }
}

macro_rules! tool_formats {
    ($($variant:ident $name:literal => $form:expr,)*) => {
        /// The name of a [`CallForm`].
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub enum ToolFormat {
            $($variant,)*
        }

        impl Named for ToolFormat {
            const ALL: &[Self] = &[$(Self::$variant,)*];

            fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }

        impl ToolFormat {
            pub fn form(self) -> &'static CallForm {
                match self {
                    $(Self::$variant => {
                        const FORM: CallForm = $form;
                        &FORM
                    })*
                }
            }
        }
    };
}

/// DeepSeek's markup, whose versions differ only in the names of their tags.
macro_rules! dsml {
    ($calls:literal, $invoke:literal, $parameter:literal) => {
        opened_by(
            concat!("<｜DSML｜", $calls, ">"),
            &[Layout {
                before: &[],
                call: CallShape::Named(NamedCall {
                    before_name: &["\n", concat!("<｜DSML｜", $invoke, " name=\"")],
                    before_id: None,
                    after_name: &["\">"],
                    pairs: Some(Pairs {
                        before_key: &["\n", concat!("<｜DSML｜", $parameter, " name=\"")],
                        after_key: &["\" string=\"false\">"],
                        after_string_key: Some(&["\" string=\"true\">"]),
                        values: Values::Tagged { padding: "", closer: concat!("</｜DSML｜", $parameter, ">") },
                        between: &[],
                        is_sorted: false,
                    }),
                    end: &["\n", concat!("</｜DSML｜", $invoke, ">")],
                }),
                between: Some(&[]),
                closer: &["\n", concat!("</｜DSML｜", $calls, ">")],
            }],
        )
    };
}

tool_formats! {
    Hermes "hermes" => opened_by("<tool_call>", &[Layout {
        before: &["\n"],
        call: CallShape::Object("arguments"),
        between: Some(&["\n", "</tool_call>", "\n", "<tool_call>", "\n"]),
        closer: &["\n", "</tool_call>", "\n"],
    }]),
    Llama3 "llama3" => CallForm {
        is_bare: true,
        ..opened_by("<|python_tag|>", &[Layout { call: CallShape::Object("parameters"), ..ONE_CALL }])
    },
    Mistral "mistral" => opened_by("[TOOL_CALLS]", &[
        JSON_LIST,
        Layout { before: &[" ", "["], ..JSON_LIST },
        Layout {
            call: CallShape::Named(NamedCall { before_id: Some("[CALL_ID]"), ..named(&[], &["[ARGS]"], &[]) }),
            between: Some(&["[TOOL_CALLS]"]),
            ..ONE_CALL
        },
    ]),
    QwenXml "qwen-xml" => opened_by("<tool_call>", &[Layout {
        before: &[],
        call: function_tag("\n"),
        between: Some(&["\n", "</tool_call>", "\n", "<tool_call>"]),
        closer: &["\n", "</tool_call>", "\n"],
    }]),
    Glm "glm" => CallForm {
        end_tokens: &["<|observation|>"],
        ..opened_by("<tool_call>", &[Layout {
            before: &[],
            call: CallShape::Named(NamedCall {
                pairs: Some(tagged(&["\n", "<arg_key>"], &["</arg_key>", "\n", "<arg_value>"], "", "</arg_value>")),
                ..named(&[], &[], &[])
            }),
            between: Some(&["\n", "</tool_call>", "\n", "<tool_call>"]),
            closer: &["\n", "</tool_call>"],
        }])
    },
    DeepSeekV3 "deepseek-v3" => opened_by("<｜tool▁calls▁begin｜>", &[Layout {
        before: &[],
        call: CallShape::Named(named(
            &["<｜tool▁call▁begin｜>", "function", "<｜tool▁sep｜>"],
            &["\n", "```json", "\n"],
            &["\n", "```", "<｜tool▁call▁end｜>"],
        )),
        between: Some(&["\n"]),
        closer: &["<｜tool▁calls▁end｜>"],
    }]),
    DeepSeekV31 "deepseek-v3.1" => opened_by("<｜tool▁calls▁begin｜>", &[Layout {
        before: &[],
        call: CallShape::Named(named(&["<｜tool▁call▁begin｜>"], &["<｜tool▁sep｜>"], &["<｜tool▁call▁end｜>"])),
        between: Some(&[]),
        closer: &["<｜tool▁calls▁end｜>"],
    }]),
    DeepSeekV32 "deepseek-v3.2" => dsml!("function_calls", "invoke", "parameter"),
    DeepSeekV4 "deepseek-v4" => dsml!("tool_calls", "invoke", "parameter"),
    DeepSeekV41 "deepseek-v4.1" => dsml!(" calls", " invoke", " parameter"),
    Phi4Mini "phi4-mini" => opened_by("<|tool_call|>", &[Layout { closer: &["]", "<|/tool_call|>"], ..JSON_LIST }]),
    Granite3 "granite3" => opened_by("<|tool_call|>", &[JSON_LIST]),
    Nemotron "nemotron" => opened_by("<TOOLCALL>", &[Layout { closer: &["]", "</TOOLCALL>", "\n"], ..JSON_LIST }]),
    Gemma4 "gemma4" => CallForm {
        end_tokens: &["<|tool_response>", "<turn|>"],
        ..opened_by("<|tool_call>", &[Layout {
            before: &[],
            call: CallShape::Named(NamedCall {
                pairs: Some(Pairs { is_sorted: true, ..listed(&[":"], Values::Quoted("<|\"|>"), &[","]) }),
                ..named(&["call:"], &["{"], &["}"])
            }),
            between: Some(&["<tool_call|>", "<|tool_call>"]),
            closer: &["<tool_call|>"],
        }])
    },
    Harmony "harmony" => CallForm {
        headers: Some(Headers {
            start: "<|start|>assistant",
            end: "<|message|>",
            recipient: "to=functions.",
            answer: "<|channel|>final<|message|>",
            preamble: "<|channel|>commentary<|message|>",
        }),
        end_tokens: &["<|call|>", "<|return|>"],
        // The model names the recipient after the channel, and its template names it before.
        ..opened_by("", &[
            Layout {
                call: CallShape::Named(named(
                    &["<|channel|>commentary to=functions."],
                    &[" ", "<|constrain|>json<|message|>"],
                    &[],
                )),
                ..ONE_CALL
            },
            Layout {
                call: CallShape::Named(named(&[" to=functions."], &["<|channel|>commentary json<|message|>"], &[])),
                ..ONE_CALL
            },
        ])
    },
    Pythonic "pythonic" => CallForm {
        is_bare: true,
        ..opened_by("<|python_start|>", &[PYTHON_LIST, Layout { closer: &["]", "<|python_end|>"], ..PYTHON_LIST }])
    },
    Lfm2 "lfm2" => opened_by("<|tool_call_start|>", &[Layout { closer: &["]", "<|tool_call_end|>"], ..PYTHON_LIST }]),
    Olmo3 "olmo3" => opened_by("<function_calls>", &[Layout {
        before: &[],
        between: Some(&["\n"]),
        closer: &["</function_calls>"],
        ..PYTHON_LIST
    }]),
    SeedOss "seed-oss" => opened_by("<seed:tool_call>", &[Layout {
        before: &[],
        call: function_tag(""),
        between: Some(&["\n", "</seed:tool_call>", "\n", "<seed:tool_call>"]),
        closer: &["\n", "</seed:tool_call>"],
    }]),
    MiniMaxM2 "minimax-m2" => opened_by("<minimax:tool_call>", &[Layout {
        before: &[],
        call: CallShape::Named(NamedCall {
            pairs: Some(tagged(&["\n", "<parameter name=\""], &["\">"], "", "</parameter>")),
            ..named(&["\n", "<invoke name=\""], &["\">"], &["\n", "</invoke>"])
        }),
        between: Some(&[]),
        closer: &["\n", "</minimax:tool_call>"],
    }]),
    Functionary "functionary" => opened_by("<function=", &[Layout {
        before: &[],
        call: CallShape::Named(named(&[], &[">"], &[])),
        between: Some(&["</function>", "<function="]),
        closer: &["</function>"],
    }]),
}

const ONE_CALL: Layout = Layout { before: &[], call: CallShape::Object("arguments"), between: None, closer: &[] };
const JSON_LIST: Layout = Layout { before: &["["], between: Some(&[",", " "]), closer: &["]"], ..ONE_CALL };
const PYTHON_LIST: Layout = Layout {
    call: CallShape::Named(NamedCall {
        pairs: Some(listed(&["="], Values::Python, &[",", " "])),
        ..named(&[], &["("], &[")"])
    }),
    ..JSON_LIST
};

const fn opened_by(opener: &'static str, layouts: &'static [Layout]) -> CallForm {
    CallForm { opener, is_bare: false, layouts, headers: None, end_tokens: &[] }
}

const fn named(before_name: Marks, after_name: Marks, end: Marks) -> NamedCall {
    NamedCall { before_name, before_id: None, after_name, pairs: None, end }
}

const fn listed(after_key: Marks, values: Values, between: Marks) -> Pairs {
    Pairs { before_key: &[], after_key, after_string_key: None, values, between, is_sorted: false }
}

const fn tagged(before_key: Marks, after_key: Marks, padding: &'static str, closer: &'static str) -> Pairs {
    Pairs { before_key, ..listed(after_key, Values::Tagged { padding, closer }, &[]) }
}

const fn function_tag(padding: &'static str) -> CallShape {
    CallShape::Named(NamedCall {
        pairs: Some(tagged(&["\n", "<parameter="], &[">"], padding, "</parameter>")),
        ..named(&["\n", "<function="], &[">"], &["\n", "</function>"])
    })
}
