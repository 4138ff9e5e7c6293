mod extensions;
mod large;
mod managed;
mod openai;
mod upstream;
