mod openai;
mod upstream;
